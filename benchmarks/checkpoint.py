"""Saving and loading BERT-base with AdamW, against Paddle's own files. Exits with 1 if ours is slower."""

from __future__ import annotations

import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import paddle
from support import bert_base, median_seconds

from paddle_lr import load_checkpoint, save_checkpoint


def resumed(model: paddle.nn.Layer, folder: str, is_ours: bool) -> None:
    """Load into a new optimizer, as after a restart."""
    optimizer = paddle.optimizer.AdamW(parameters=model.parameters())
    if is_ours:
        load_checkpoint(Path(folder, "ours"), model=model, optimizer=optimizer)
    else:
        model.set_state_dict(paddle.load(f"{folder}/run.pdparams"))
        optimizer.set_state_dict(paddle.load(f"{folder}/run.pdopt"))


def main() -> int:
    model = paddle.nn.ParameterList(paddle.create_parameter(shape, "float32") for shape in bert_base())
    optimizer = paddle.optimizer.AdamW(parameters=model.parameters())
    paddle.add_n([parameter.square().sum() for parameter in model.parameters()]).backward()
    optimizer.step()
    optimizer.clear_grad()
    with tempfile.TemporaryDirectory() as folder:

        def paddle_save() -> None:
            for file, part in ((f"{folder}/run.pdparams", model), (f"{folder}/run.pdopt", optimizer)):
                paddle.save(part.state_dict(), file)
                with open(file, "rb") as stream:
                    os.fsync(stream.fileno())

        save = partial(save_checkpoint, Path(folder, "ours"), model=model, optimizer=optimizer)
        seconds = median_seconds({"paddle save": paddle_save, "save": save}, rounds=7)
        loads = {"paddle load": partial(resumed, model, folder, False), "load": partial(resumed, model, folder, True)}
        seconds |= median_seconds(loads, rounds=7)
    ratios = {verb: seconds[verb] / seconds[f"paddle {verb}"] for verb in ("save", "load")}
    for verb, ratio in ratios.items():
        print(f"{verb}: {ratio:.2f} of Paddle's {seconds[f'paddle {verb}']:.2f} s")
    return int(max(ratios.values()) > 1)


if __name__ == "__main__":
    sys.exit(main())
