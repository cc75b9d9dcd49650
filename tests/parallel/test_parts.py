import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from paddle_lr.distributed.parts import Part, copy_overlap


@st.composite
def parts_of(draw, shape):
    corner = [draw(st.integers(0, size - 1)) for size in shape]
    size = [draw(st.integers(1, whole - first)) for whole, first in zip(shape, corner)]
    start = draw(st.integers(0, math.prod(size)))
    return Part.box(shape, corner, size).sliced(start, start + draw(st.integers(0, math.prod(size) + 2)))


def positions(part):
    whole = np.arange(math.prod(part.shape)).reshape(part.shape)
    box = whole[(*(slice(first, first + size) for first, size in zip(part.corner, part.size)), ...)]
    return box.reshape(-1)[part.start : part.start + part.length]


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.integers(1, 4), max_size=4).flatmap(lambda shape: st.tuples(parts_of(shape), parts_of(shape))))
def test_just_the_shared_elements_are_copied(parts):
    source, target = parts
    result, is_shared = np.full(target.length, -1), np.isin(positions(target), positions(source))
    assert copy_overlap(source, positions(source), target, result) == is_shared.sum()
    assert result.tolist() == np.where(is_shared, positions(target), -1).tolist()
    assert Part.from_label(source.label) == source
