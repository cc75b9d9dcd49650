import copy

import paddle
import pytest

from paddle_lr import ConfigError, build_lr, from_config, schedule_from_config

from .support import REFERENCE, close, reference_cases

SUITES = ("paddleclas", "paddleocr", "paddledetection", "paddleseg")
pytestmark = pytest.mark.filterwarnings("ignore::paddle_lr.config.errors.ConfigWarning")


def assert_matches(case, scheduler):
    assert [scheduler.lr_at(step) for step, _ in case["lr"]] == close([rate for _, rate in case["lr"]])
    assert all(scheduler.lr_at(step) != close(late) for step, late in case.get("drift", []))


@pytest.mark.parametrize("case", reference_cases("mead") + reference_cases("paddlenlp"))
def test_schedules(case):
    assert_matches(case, build_lr(case["config"], case["num_iters"]))


@pytest.mark.parametrize("case", reference_cases("paddlevideo"))
def test_paddlevideo_sections_build_and_take_a_step(case):
    model, config = paddle.nn.Linear(3, 2), copy.deepcopy(case["config"])
    if case.get("refused"):
        with pytest.raises(ConfigError):
            from_config(config, model, case["num_iters"])
        return
    optimizer, scheduler = from_config(config, model, case["num_iters"])
    assert_matches(case, scheduler)
    if "file" in case:
        assert_matches(case, schedule_from_config(REFERENCE / "schedules" / case["file"], case["num_iters"]))
    scheduler.step()
    model(paddle.ones([1, 3])).sum().backward()
    optimizer.step()
    assert (model.bias.numpy() < 0).all()
    assert config == case["config"]


@pytest.mark.parametrize("case", [case for suite in SUITES for case in reference_cases(suite)])
def test_the_vision_suites(case):
    config = copy.deepcopy(case["config"])
    if case.get("refused"):
        with pytest.raises(ConfigError):
            schedule_from_config(config, case["num_iters"])
        return
    if "metrics" not in case:
        assert_matches(case, schedule_from_config(config, case["num_iters"]))
    if "file" in case:
        assert_matches(case, schedule_from_config(REFERENCE / "schedules" / case["file"], case["num_iters"]))
    if "AdamWDL" not in str(config):
        assert from_config(config, paddle.nn.Linear(3, 2), case["num_iters"])[0].get_lr() == close(case["lr"][0][1])
    assert config == case["config"]
