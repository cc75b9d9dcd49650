"""One rank of the run in test_two_ranks.py."""

import json
import zlib  # noqa: F401  Paddle 2.6 breaks a zlib that is loaded after it.
from pathlib import Path

import numpy as np
import paddle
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


def main():
    fleet.init(is_collective=True)
    rank = paddle.distributed.get_rank()
    wrappers = {"DataParallel": [paddle.DataParallel], "fleet": [fleet.distributed_model, fleet.distributed_optimizer]}
    halves = BATCHES[:, rank::2]
    weights = {
        f"{name}, fused={fused}": train(halves, fused, *wrappers[name]) for name in wrappers for fused in (False, True)
    }
    Path(f"{rank}.json").write_text(json.dumps(weights))
    paddle.distributed.barrier()


if __name__ == "__main__":
    main()
