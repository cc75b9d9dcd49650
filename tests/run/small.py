"""A small model and its data."""

import json
from pathlib import Path

import numpy as np
import paddle
from paddle import nn

import paddle_lr

COSINE = {"name": "WarmupCosine", "learning_rate": 0.1, "warmup": 1}


def rows(count=11):
    return [np.float32([np.sin(index), np.cos(index)]) for index in range(count)]


def linear():
    return nn.Linear(2, 1, nn.initializer.Constant(0.5))


def config(length=None, **section):
    return {**(length or {"epochs": 2}), "OPTIMIZER": {"name": "Momentum", "learning_rate": COSINE, **section}}


def loss_of(model, batch):
    return (model(batch) - 1).square().mean()


def started(whole=None, model=None, batch_size=2, data=None, **options):
    """The run and its model."""
    model = model or linear()
    loader = paddle_lr.create_dataloader(rows() if data is None else data, "train", batch_size, seed=0)
    return paddle_lr.Run(whole or config(), model, loader, **{"progress": False, **options}), model


def finished(run, model):
    for batch in run:
        run.backward(loss_of(model, batch))
    return values_of(model)


def names_in(folder):
    return sorted(path.name for path in folder.iterdir() if path.name not in (".lock", "config.yaml", "metrics.jsonl"))


def values_of(model):
    return [value for parameter in model.parameters() for value in parameter.numpy().ravel().tolist()]


class Counter:
    def __init__(self, value=0):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def set_state_dict(self, state):
        self.value = state["value"]


class Stream:
    """Without a cursor."""

    def __init__(self, samples):
        self.samples, self.reads = samples, 0

    def __iter__(self):
        for sample in self.samples:
            self.reads += 1
            yield sample


class CursorStream(Stream):
    position = 0

    def __iter__(self):
        while self.position < len(self.samples):
            self.position, self.reads = self.position + 1, self.reads + 1
            yield self.samples[self.position - 1]

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def token_rows(count=12):
    """Sequences of 4 places, of which the first 0 to 4 hold a token."""
    random = np.random.RandomState(0)
    return [(random.randn(4, 2).astype("float32"), np.float32(np.arange(4) < index * 7 % 5)) for index in range(count)]


def token_loss(model, batch):
    """The mean over the tokens, which is NaN without any, and their number."""
    inputs, mask = batch
    return ((model(inputs).squeeze(-1) - 1).square() * mask).sum() / mask.sum(), mask.sum()


def on_whole_windows(whole, samples, size, num_iters):
    """The weights after a hand-written loop with one batch for each update."""
    model, loader = linear(), paddle_lr.create_dataloader(samples, "train", size, seed=0)
    optimizer, _ = paddle_lr.from_config(whole, model, num_iters)
    for _ in range(whole["epochs"]):
        for batch in loader:
            (loss_of(model, batch) if paddle.is_tensor(batch) else token_loss(model, batch)[0]).backward()
            paddle_lr.apply_update(optimizer)
    return values_of(model)


def log_in(folder):
    """The lines of a run's log, without their seconds."""
    lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in line.items() if key != "seconds"} for line in lines]
