import numpy as np
import paddle
import pytest
from paddle.distributed import fleet

from paddle_lr import LARS

BATCHES = np.random.default_rng(0).normal(size=(5, 8, 3)).astype("float32")


def train(batches, fused, wrap_model=lambda model: model, wrap_optimizer=lambda optimizer: optimizer):
    paddle.seed(0)
    model = paddle.nn.Sequential(paddle.nn.Linear(3, 4), paddle.nn.Tanh(), paddle.nn.Linear(4, 1))
    clip = paddle.nn.ClipGradByGlobalNorm(1.0)
    optimizer = wrap_optimizer(LARS(0.5, 0.9, model.parameters(), 0.01, eta=0.1, grad_clip=clip, fused=fused))
    wrapped = wrap_model(model)
    for batch in batches:
        (wrapped(paddle.to_tensor(batch)) - 1).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()
    return np.concatenate([tensor.numpy().ravel() for tensor in model.parameters()]).tolist()


def train_on_halves(_):
    fleet.init(is_collective=True)
    halves = BATCHES[:, paddle.distributed.get_rank() :: 2]
    wrappers = [[paddle.DataParallel], [fleet.distributed_model, fleet.distributed_optimizer]]
    return [train(halves, fused, *wrapping) for wrapping in wrappers for fused in (False, True)]


def test_two_half_batches_end_where_the_whole_batch_does(on_two_ranks):
    first, second = on_two_ranks(train_on_halves)
    assert first == second == [pytest.approx(train(BATCHES, fused=False), abs=1e-5)] * 4
