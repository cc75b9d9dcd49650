import pytest

from paddle_lr import schedule_from_config
from paddle_lr.schedules.analysis import boundaries, sample_steps
from paddle_lr.schedules.section_scheduler import rate_curves

from .support import any_run_length

STEPS = {"name": "MultiStepDecay", "learning_rate": 1, "milestones": [2, 5]}
WARMED = {"name": "LinearWarmup", "warmup_steps": 1, "start_lr": 0, "end_lr": 1, "learning_rate": STEPS}
CUT_SHORT = {"name": "Phases", "phases": [{"schedule": {**STEPS, "milestones": [2, 50]}, "length": "9 steps"}]}


def curves(rate, **section):
    return rate_curves(schedule_from_config({"OPTIMIZER": {"learning_rate": rate, **section}}, 10, epochs=10))


@pytest.mark.parametrize(
    ("rate", "expected"),
    [
        (0.1, []),
        (STEPS, [20, 50]),
        (WARMED, [10, 30, 60]),
        ({**WARMED, "iter_step": True}, [1, 3, 6]),
        (CUT_SHORT, [2, 9]),
    ],
)
@any_run_length
def test_boundaries_are_in_updates(rate, expected):
    assert boundaries(curves(rate)["default"]) == expected


def test_a_delay_moves_them():
    groups = {"late": {"params": "*", "learning_rate": {"ref": "default", "delay": "3 steps"}}}
    assert boundaries(curves(STEPS, groups=groups)["late"]) == [3, 23, 53]


def test_samples_keep_both_ends_and_both_sides_of_a_jump():
    assert sample_steps(curves(STEPS)["default"], 0, 100, 2) == [0, 19, 20, 49, 50, 99]
