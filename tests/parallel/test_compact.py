"""Under any sharding, each element of a compact optimizer gets the random bits that it gets in one process."""

import numpy as np
import paddle
import pytest

from ..ranks import on_ranks
from .test_modes import needs_paddle_3
from .training import Training, connect, distance

pytestmark = needs_paddle_3
# The loss is 0, so only the weight decay acts, and only the rounding of the velocity could differ between layouts.
SECTION = {"name": "Momentum", "learning_rate": 0.25, "weight_decay": 0.5, "fused": True, "compact": True}


@pytest.fixture(autouse=True)
def _numba():
    pytest.importorskip("numba")


def weights_after(updates, mode="", load=None, save=None):
    if mode:
        connect(mode)
    mse_loss = paddle.nn.functional.mse_loss
    paddle.nn.functional.mse_loss = lambda *given, **options: 0 * mse_loss(*given, **options)
    paddle.nn.MSELoss.forward = lambda _, *given: 0 * mse_loss(*given)
    training = Training(SECTION, mode, scale=0 if load else 1)
    if load:
        training.load(load)
    training.until(updates)
    if save:
        training.save(save)
    return training.weights()


def gap(expected, *arguments):
    return distance(weights_after(6, *arguments), expected)


def change_layout(folder, first, first_ranks, second, second_ranks):
    (expected,) = on_ranks(1, weights_after, 6)
    on_ranks(first_ranks, weights_after, 3, first, None, folder)
    return on_ranks(second_ranks, gap, expected, second, folder)


@pytest.mark.parametrize(
    "layouts", [("v1", 2, "p_g_os", 3), ("v2+mp", 4, "os_g", 2), ("pp", 2, "v2", 3), ("mp", 2, "dp", 2)]
)
def test_a_run_ends_with_the_bits_of_one_process_whatever_its_layouts(job, layouts):
    assert np.max(job(change_layout, *layouts)) == 0
