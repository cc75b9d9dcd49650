"""The real trainer of paddleseg: CONFIG QUARTERS_DONE."""

import sys

import numpy as np
import paddle
from paddleseg.core import train
from paddleseg.cvlibs import Config, SegBuilder
from paddleseg.cvlibs.config_checker import ConfigChecker
from probe import BATCH_SIZE, Probe


class Net(Probe):
    def forward(self, images):
        return [self.loss()]


class Images(paddle.io.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return {"img": np.zeros((1, 1, 1), "float32"), "label": np.zeros(1, "int64")}


def rising(logits, labels):
    """Its value rises as the weights fall, and its gradient stays 1."""
    return (logits if BATCH_SIZE else logits - 2 * logits.detach()).reshape([1])


config, done = Config(sys.argv[1], batch_size=1, checker=ConfigChecker([])), 4 * int(sys.argv[2])
builder = SegBuilder(config)
builder.model = Net()
options = {"save_interval": 8, "resume_model": f"out/iter_{done}" if done else None, "iters": config.iters}
paddle.flops = lambda *_, **__: 0  # The trainer ends by counting the operations of a real network.
train(
    builder.model,
    Images(),
    None,
    builder.optimizer,
    "out",
    batch_size=1,
    use_ema="--use_ema" in sys.argv,
    losses={"types": [rising], "coef": [1]},
    **options,
)
