"""Each feature of a section under each mode, against one process, and with checkpoints in both directions."""

import tempfile
import traceback
import warnings
from functools import cache

import paddle
import pytest

import paddle_lr

from ..ranks import on_ranks
from ..support import ROOT
from .features import MODES, SECTIONS, features_to_try, refusal, table
from .training import START, UPDATES, Training, connect, distance

HALF = UPDATES // 2
needs_paddle_3 = pytest.mark.skipif(paddle.__version__ < "3", reason="the patches and fleet's options need Paddle 3")


def ending(training):
    training.until(UPDATES)
    return training.averages(), training.weights()


def gap(found, expected):
    return max(map(distance, found, expected))


@cache
def alone(feature):
    """One process's checkpoint halfway, its description there, and its ending."""
    folder, training = tempfile.TemporaryDirectory(), Training(SECTIONS[feature]).until(HALF)
    description = paddle_lr.describe(training.save(folder.name).optimizer)
    return folder, (dict(description), str(description)), ending(training)


def try_feature(folder, mode, feature):
    section, (checkpoint, description, expected), training = SECTIONS[feature], alone(feature), None
    try:
        training = Training(section, mode)
        training.until(HALF)
    except (AssertionError, ValueError):
        return {"error": traceback.format_exc(), "moved": training and distance(training.weights(), START)}
    described = paddle_lr.describe(training.save(folder).optimizer)
    unbroken = ending(training)
    return {
        "describes alike": (dict(described), str(described)) == description,
        "against one process": gap(unbroken, expected),
        "resumed": max(
            gap(ending(target.load(folder)), unbroken) for target in (Training(section, mode, scale=0), training)
        ),
        "from one process": gap(ending(Training(section, mode, scale=0).load(checkpoint.name)), expected),
    }


def try_features(folder, mode):
    connect(mode)
    warnings.filterwarnings("error", module="paddle_lr")
    # Paddle 2.6 uses this part of protobuf, whose warning names Paddle's caller.
    warnings.filterwarnings("ignore", r"label\(\) is deprecated", DeprecationWarning)
    return {
        feature: try_feature(f"{folder}/{index}", mode, feature) for index, feature in enumerate(features_to_try(mode))
    }


def try_mode(folder, mode):
    for feature in features_to_try(mode):
        alone(feature)
    by_rank = on_ranks(MODES[mode], try_features, folder, mode)
    for index, feature in enumerate(features_to_try(mode)):
        if "error" not in (found := by_rank[0][feature]):
            loaded = Training(SECTIONS[feature], scale=0).load(f"{folder}/{index}")
            found["into one process"] = gap(ending(loaded), alone(feature)[2])
    return by_rank


@pytest.mark.parametrize(
    ("mode", "feature"),
    [
        pytest.param(mode, feature, marks=[needs_paddle_3] * (mode != "v1"))
        for mode in MODES
        for feature in features_to_try(mode)
    ],
)
def test_a_feature_holds_or_is_refused_on_all_ranks(job, mode, feature):
    by_rank = [found[feature] for found in job(try_mode, mode)]
    for found in by_rank:
        if message := refusal(mode, feature):
            assert message in found["error"] and not found["moved"]
        else:
            assert "error" not in found, found["error"]
            assert found["describes alike"] and found["resumed"] == 0
            assert max(found["against one process"], found["from one process"], by_rank[0]["into one process"]) < 2e-5


def test_the_manual_has_this_table():
    assert table() in (ROOT / "docs/reference/parallel.md").read_text(encoding="utf-8"), "run `make docs`"
