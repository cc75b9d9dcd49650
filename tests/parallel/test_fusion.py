"""`tensor_fusion` hands the optimizer buffers of many parameters."""

import pytest

from ..ranks import on_ranks
from .features import ADAMW, SECTIONS
from .test_checkpoints import error_of
from .test_modes import needs_paddle_3
from .training import START, UPDATES, Training, connect, distance

pytestmark = needs_paddle_3
CASES = {
    "plain": ADAMW,
    **{name: section for name, section in SECTIONS.items() if "Fused" not in name and "main" not in name},
}


def try_fused(folder, expected, fuses_optimizer):
    connect("fusion", fuse_optimizer=fuses_optimizer)
    found = {}
    for name, section in CASES.items():
        training = Training(section, "fusion")
        error = error_of(lambda training=training: training.until(UPDATES))
        found[name] = error, distance(training.weights(), START if error else expected[name])
    return found, error_of(lambda: training.save(folder))


def with_fusion(folder, fuses_optimizer):
    expected = {name: Training(section).until(UPDATES).weights() for name, section in CASES.items()}
    return on_ranks(2, try_fused, folder, expected, fuses_optimizer)


@pytest.mark.parametrize("fuses_optimizer", [True, False])
def test_a_section_is_equal_or_refused_before_any_change(job, fuses_optimizer):
    for found, of_save in job(with_fusion, fuses_optimizer):
        assert "tensor_fusion" in of_save
        assert not found["plain"][0] and not found["Exemptions from weight decay"][0]
        for name, (error, gap) in found.items():
            assert ("tensor_fusion" in error and gap == 0) if error else gap < 2e-5, (name, error, gap)
            assert fuses_optimizer or not error
