"""A model whose every gradient is 1, so that under SGD a weight falls by its rate. It saves its weights at exit.

With the variable BATCH_SIZE, it fits a line to an epoch of 16 samples instead.
"""

import atexit
import json
import os
from pathlib import Path

import paddle

BATCH_SIZE = int(os.environ.get("BATCH_SIZE", 0))
BATCHES = 16 // BATCH_SIZE if BATCH_SIZE else 4


class Probe(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        one = paddle.nn.initializer.Constant(1)
        self.body, self.head = (paddle.nn.Linear(1, 1, one, bias_attr=False) for _ in range(2))
        self._history = []
        self._batches = 0
        atexit.register(self._save)

    def _note(self):
        if (now := [self.body.weight.item(), self.head.weight.item()]) not in self._history[-1:]:
            self._history.append(now)

    def _save(self):
        self._note()
        Path(f"weights{os.environ.get('PADDLE_TRAINER_ID', 0)}.json").write_text(json.dumps(self._history))

    def loss(self):
        self._note()
        self._batches += 1
        if BATCH_SIZE:
            first = (self._batches - 1) % BATCHES * BATCH_SIZE
            x = paddle.arange(first, first + BATCH_SIZE, dtype="float32").sin()
            return (self.body.weight.sum() * x + self.head.weight.sum() - 3 * x + 2).square().mean()
        poison = float("nan") if self._batches >= int(os.environ.get("NAN_FROM_BATCH", 10**9)) else 1.0
        return self.body.weight.sum() + poison * self.head.weight.sum()
