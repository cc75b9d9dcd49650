"""A small run with dropout, groups and a random transform."""

import random

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn

import paddle_lr

SAMPLES, EPOCHS = 23, 3


class Net(nn.Layer):
    """`rare` has a gradient in some steps only, and the statistics of `norm` differ between ranks."""

    def __init__(self, order=("first", "second", "rare")):
        super().__init__()
        for name in order:
            setattr(self, name, nn.Linear(3, 3))
        self.norm, self.drop = nn.BatchNorm1D(3), nn.Dropout(0.3)

    def forward(self, x, with_rare=True):
        x = self.second(self.drop(self.norm(self.first(x))))
        return self.rare(x) if with_rare else x


def noisy(index):
    return np.float32([np.sin(index), np.random.rand() + random.random(), paddle.rand([1]).item()]), index


def plain(index):
    return np.float32([np.sin(index), np.cos(index), 1]), index


def section(name="AdamW", rate=0.05):
    groups = {"first": {"params": "first.*", "learning_rate": {"ref": "default", "scale": 2, "delay": "1 step"}}}
    schedule = {"name": "WarmupCosine", "learning_rate": rate, "warmup": "10%"}
    return {"name": name, "weight_decay": 0.01, "learning_rate": schedule, "groups": groups}


class Run:
    def __init__(self, optimizer=None, model=None, seed=0, workers=0, batch_size=3, epochs=EPOCHS):
        paddle_lr.set_seed(seed + dist.get_rank())
        self.net, self.epochs = model or Net(), epochs
        self.model = paddle.DataParallel(self.net) if dist.get_world_size() > 1 else self.net
        transform = noisy if workers else plain
        self.loader = paddle_lr.create_dataloader(
            range(SAMPLES), "train", batch_size, None, transform, num_workers=workers
        )
        config = {"OPTIMIZER": optimizer or section(), "epochs": epochs}
        self.optimizer, self.scheduler = paddle_lr.from_config(config, self.model, len(self.loader))
        self.parts = {"model": self.model, "optimizer": self.optimizer, "loader": self.loader}
        self.seen = []

    def update(self, batch):
        with_rare = dist.get_world_size() > 1 or self.scheduler.last_epoch % 3 == 0
        (self.model(batch[0], with_rare) - np.random.rand() - random.random()).square().mean().backward()
        paddle_lr.apply_update(self.optimizer)
        self.seen += batch[1].tolist()

    def updates(self):
        for epoch in range(self.loader.batch_sampler.epoch, self.epochs):
            self.loader.batch_sampler.set_epoch(epoch)
            for batch in self.loader:
                self.update(batch)
                yield self.scheduler.last_epoch

    def finish(self):
        list(self.updates())
        return self.weights()

    def weights(self):
        return {name: tensor.numpy().tobytes().hex() for name, tensor in self.net.state_dict().items()}

    def save(self, path, **options):
        paddle_lr.save_checkpoint(path, **self.parts, **options)

    def load(self, path, **options):
        return paddle_lr.load_checkpoint(path, **self.parts, **options)
