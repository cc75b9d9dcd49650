"""How a suite's file says that the samples of an epoch become updates."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..config import values
from ..config.errors import Place
from ..config.placed import place_of
from ..config.section import accumulate_in
from . import hugging_face
from .dialects import TRAINER
from .source import Source

_PLAIN_SAMPLERS = (None, "DistributedBatchSampler", "BatchSampler")


class Batching(NamedTuple):
    """`batch_size` is of one card, and None if the file does not tell. An update has `accumulate` batches.

    With `ends_with_update`, the batches that are left at the end of an epoch make an update too.
    """

    batch_size: int | None = None
    drops_last: bool = False
    accumulate: int = 1
    ends_with_update: bool = False

    def updates_in(self, samples: int, global_batch_size: int) -> int:
        batches = (math.floor if self.drops_last else math.ceil)(samples * self.accumulate / global_batch_size)
        if self.ends_with_update or batches < self.accumulate:
            return math.ceil(batches / self.accumulate)
        return batches // self.accumulate


def batching_of(config: Mapping[str, Any]) -> Batching:
    def read(path: str, check: values.Check, default: Any = None) -> Any:
        value = values.with_numbers(values.setting(config, path))
        return default if value is None else check(value, place_of(config, Place()).at(*path.split(".")))

    count = values.whole(1)
    accumulate = accumulate_in(config) or 1
    if "TrainReader" in config:  # PaddleDetection
        drops_last = read("TrainReader.drop_last", values.flag, True)
        return Batching(read("TrainReader.batch_size", count), drops_last, accumulate, ends_with_update=True)
    if sampler := values.setting(config, "DataLoader.Train.sampler"):  # PaddleClas
        is_plain = values.setting(sampler, "name") in _PLAIN_SAMPLERS
        return Batching(
            read("DataLoader.Train.sampler.batch_size", count) if is_plain else None,
            read("DataLoader.Train.sampler.drop_last", values.flag, False),
            read("Global.update_freq", count, 1),
        )
    if values.setting(config, "Train.loader") and not values.setting(config, "Train.sampler"):  # PaddleOCR
        batch_size = read("Train.loader.batch_size_per_card", count)
        drops_last = read("Train.loader.drop_last", values.flag, False)
        return Batching(batch_size, drops_last, accumulate, ends_with_update=True)
    if accumulate > 1 and "gradient_accumulation_steps" not in config:
        return Batching(accumulate=accumulate, ends_with_update=True)
    return Batching(
        read("per_device_train_batch_size", count),
        read("dataloader_drop_last", values.flag, False),
        read("gradient_accumulation_steps", count, 1),
        ends_with_update=hugging_face.is_theirs(Source(config, Place(), TRAINER)),
    )
