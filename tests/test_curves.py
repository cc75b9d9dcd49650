import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paddle_lr.schedules import curves, user_curves

rate = st.floats(0, 10)
length = st.integers(1, 10**9)


@given(rate, rate, length)
def test_shapes_hit_both_ends_exactly_and_hold(start, end, length):
    for shape in (
        curves.Linear(start, end, length),
        curves.Cosine(start, end, length),
        curves.Polynomial(start, end, length, 2),
    ):
        assert [shape.at(0), shape.at(length), shape.at(3 * length + 1)] == [start, end, end]


def test_a_line_stays_precise_just_before_zero():
    assert curves.Linear(1.0, 0.0, 10**12).at(10**12 - 1) == pytest.approx(1e-12, rel=1e-14, abs=0)


def test_a_piece_that_starts_no_later_replaces_an_earlier_one():
    one, two, three = map(curves.Constant, (1, 2, 3))
    chained = curves.chain(one, curves.Piece(5, two, 5), curves.Piece(3, three, 3))
    assert [chained.at(step) for step in (2, 3, 5, 9)] == [1, 3, 3, 3]


@given(st.integers(1, 1000), st.integers(2, 10), st.integers(1, 9))
def test_restarts_fall_on_the_exact_step(first, growth, restart):
    step = sum(first * growth**k for k in range(restart))
    curve = curves.cosine_restarts(1.0, 0.0, first, growth)
    assert curve.at(step) == 1.0
    assert curve.at(step + first * growth**restart / 2) == pytest.approx(0.5)


@pytest.mark.parametrize("bad", [-1.0, math.nan, math.inf])
def test_a_users_function_cannot_give_an_impossible_rate(bad):
    with pytest.raises(ValueError, match="at step 3"):
        user_curves.FromFunction(lambda step: bad).at(3)
    with pytest.raises(ValueError, match="at step 1"):
        user_curves.Recurrence(1.0, lambda step, previous: bad).at(3)
