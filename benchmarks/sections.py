"""Each fused optimizer from a section, in each kind of loop, beside the same section without `fused`.

The model has the tensors of MobileNetV3-Large, with a regularizer and a multiplier on each BatchNorm, as in the suites.
The time is all that lies between a backward pass and the next forward pass, on one thread. PaddleNLP's trainer and
PaddleSeg's take part where they are installed.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import logging
import statistics
import tempfile
import time
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from support import HEADER, report  # isort: skip
import numpy as np
import paddle
import yaml

import paddle_lr

NAMES = ("SGD", "Momentum", "Adam", "AdamW", "Lamb", "LARS", "Lion", "ScheduleFreeAdamW", "Muon")
UPDATES = 16
Section = dict[str, Any]


class Clocked(paddle.nn.Layer):
    """Has real tensors, but no real forward pass. `gaps` are the seconds from each backward pass to the next call."""

    def __init__(self) -> None:
        super().__init__()
        self.network = paddle.vision.models.mobilenet_v3_large()
        self.gaps: list[float] = []
        self._trained = [tensor for tensor in self.network.parameters() if not tensor.stop_gradient]
        self._last_gradient_at = 0.0
        for layer in self.network.sublayers():
            for tensor in layer.parameters() if isinstance(layer, paddle.nn.BatchNorm2D) else ():
                tensor.regularizer = paddle.regularizer.L2Decay(0.0)
                tensor.optimize_attr["learning_rate"] = 0.5
        for tensor in self._trained:
            tensor.register_hook(self._note_time)

    def _note_time(self, _: paddle.Tensor) -> None:
        self._last_gradient_at = time.perf_counter()

    def forward(self, *_: Any, **__: Any) -> tuple[paddle.Tensor]:
        self.gaps.append(time.perf_counter() - self._last_gradient_at)
        return (paddle.add_n([(tensor - 0.1).square().mean() for tensor in self._trained]),)


def in_own_loop(section: Section, model: Clocked, _: Path) -> None:
    optimizer = paddle_lr.from_config({"max_steps": UPDATES, "OPTIMIZER": section}, model)[0]
    for _update in range(UPDATES):
        model()[0].backward()
        paddle_lr.apply_update(optimizer)


def in_run(section: Section, model: Clocked, folder: Path) -> None:
    loader = paddle_lr.create_dataloader(np.ones((UPDATES, 1), "float32"))
    run = paddle_lr.Run({"epochs": 1, "OPTIMIZER": section}, model, loader, output_dir=folder)
    for _ in run:
        run.backward(model()[0])


def in_paddlenlp(section: Section, model: Clocked, folder: Path) -> None:
    module = import_module("paddlenlp.trainer")
    options = {"device": "cpu", "report_to": ["none"], "save_strategy": "no", "remove_unused_columns": False}
    args = module.TrainingArguments(str(folder), max_steps=UPDATES, per_device_train_batch_size=1, **options)
    trainer = module.Trainer(model, args=args, train_dataset=[{"x": [1]}] * UPDATES)
    paddle_lr.configure_trainer(trainer, {"OPTIMIZER": section})
    trainer.train()


def in_paddleseg(section: Section, model: Clocked, folder: Path) -> None:
    paddle_lr.configure_suite()
    libraries = import_module("paddleseg.cvlibs")
    file = folder / "config.yaml"
    file.write_text(yaml.safe_dump({"iters": UPDATES, "batch_size": 1, "OPTIMIZER": section}))
    builder = libraries.SegBuilder(libraries.Config(str(file), checker=libraries.config_checker.ConfigChecker([])))
    builder.model = model
    samples = [{"img": np.zeros((1, 1, 1), "float32"), "label": np.zeros(1, "int64")}] * (2 * UPDATES)
    losses = {"types": [lambda logits, _: logits.reshape([1])], "coef": [1]}
    paddle.flops = lambda *_, **__: 0  # The trainer ends by counting the operations of a real forward pass.
    train = import_module("paddleseg.core").train
    train(model, samples, None, builder.optimizer, str(folder), UPDATES, batch_size=1, losses=losses)


Loop = Callable[[Section, Clocked, Path], None]
# With the package that each needs. The suite comes last, as it takes over the process.
LOOPS: dict[str, tuple[Loop, str]] = {
    "own loop": (in_own_loop, "paddle"),
    "Run": (in_run, "paddle"),
    "PaddleNLP": (in_paddlenlp, "paddlenlp"),
    "PaddleSeg": (in_paddleseg, "paddleseg"),
}


def seconds_between_passes(loop: Loop, name: str, is_fused: bool) -> float:
    rate = {"name": "WarmupCosine", "learning_rate": 1e-3, "warmup": "10%"}
    section = {"name": name, "fused": is_fused, "learning_rate": 1e-3 if name.startswith("Schedule") else rate}
    section |= {"weight_decay": 1e-4, "grad_clip": {"name": "ClipGradByGlobalNorm", "value": 0.1}}
    model = Clocked()
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        loop(section, model, Path(stack.enter_context(tempfile.TemporaryDirectory())))
    return statistics.median(model.gaps[3:])


def main() -> None:
    installed = [title for title, (_, package) in LOOPS.items() if find_spec(package)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loops", nargs="+", choices=installed, default=installed)
    parser.add_argument("--names", nargs="+", choices=NAMES, default=NAMES[:-1], help="Muon takes minutes on a CPU")
    args = parser.parse_args()
    paddle.set_device("cpu")
    logging.disable(logging.WARNING)
    print(HEADER)
    for title in args.loops:
        for name in args.names:
            if (title, name) != ("PaddleSeg", "ScheduleFreeAdamW"):  # A suite would not evaluate its average.
                ours, peer = (seconds_between_passes(LOOPS[title][0], name, is_fused) for is_fused in (True, False))
                report(f"{title:14}{name}", {"ours": ours, "peer": peer}, None)


if __name__ == "__main__":
    main()
