"""Bytes and peak memory of a checkpoint of BERT-base's shapes with AdamW, on two ranks of sharding V1. For Linux.

Exits with 1 if a rank writes more than 0.6 of the bytes, or needs more than the largest tensor and 10% of its state.
"""

from __future__ import annotations

import math
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import paddle
from paddle.distributed import fleet
from support import bert_base

from paddle_lr import load_checkpoint, save_checkpoint


def megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def rise_and_seconds(action: Callable[[], Any]) -> tuple[float, float]:
    """Return how far the peak lies above the memory before, and the time taken."""
    Path("/proc/self/clear_refs").write_text("5")
    before = megabytes("VmRSS")
    start = time.perf_counter()
    action()
    return megabytes("VmHWM") - before, time.perf_counter() - start


def on_a_rank(folder: Path) -> int:
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": 1, "sharding_degree": 2}
    fleet.init(is_collective=True, strategy=strategy)
    model = paddle.nn.ParameterList(paddle.create_parameter(shape, "float32") for shape in bert_base())

    def new_optimizer() -> Any:
        return fleet.distributed_optimizer(paddle.optimizer.AdamW(parameters=model.parameters()))

    optimizer = new_optimizer()
    rank = paddle.distributed.get_rank()
    for parameter in model.parameters():
        parameter.square().sum().backward()
    optimizer.step()
    optimizer.clear_grad()
    state = sum(4 * math.prod(tensor.shape) for tensor in optimizer.state_dict().values()) / 2**20
    limit = 4 * max(map(math.prod, bert_base())) / 2**20 + state / 10
    parts = {"path": folder / "run", "model": model, "optimizer": optimizer}
    found = {"save": rise_and_seconds(partial(save_checkpoint, **parts))}
    found["load"] = rise_and_seconds(partial(load_checkpoint, **parts))
    rise, seconds = rise_and_seconds(partial(load_checkpoint, **parts | {"optimizer": new_optimizer()}))
    found["load into a new optimizer, beyond its state"] = rise - state, seconds
    sizes = {file.name: file.stat().st_size for file in folder.glob("run/*/*")}
    share = sizes[f"tensors-{rank}.safetensors"] / sum(sizes.values())
    lines = [f"{name}: {rise:.0f} MB more, in {seconds:.1f} s" for name, (rise, seconds) in found.items()]
    report = f"rank {rank} writes {share:.3f} of the bytes; its state is {state:.0f} MB, and its limit {limit:.0f} MB"
    (folder / f"{rank}.txt").write_text("\n  ".join([report, *lines]))
    paddle.distributed.barrier()
    return int(share > 0.6 or max(rise for rise, _ in found.values()) > limit)


def main() -> int:
    if len(sys.argv) > 1:
        return on_a_rank(Path(sys.argv[1]))
    with tempfile.TemporaryDirectory() as folder:
        launcher = [sys.executable, "-m", "paddle.distributed.launch", "--host", "127.0.0.1", "--nproc_per_node", "2"]
        result = subprocess.run([*launcher, "--log_dir", folder, __file__, folder], capture_output=True, text=True)
        print("\n".join(file.read_text() for file in sorted(Path(folder).glob("*.txt"))) or result.stdout)
    return result.returncode


if __name__ == "__main__":
    sys.exit(main())
