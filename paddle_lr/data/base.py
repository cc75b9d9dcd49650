"""What all loaders from `create_dataloader` have in common."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Generator, Iterable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import paddle

from ..paddle_internals.ops import default_collate_fn
from ..schedules.loop_watch import BatchCounts


class Position(NamedTuple):
    """A place in the data. `samples` counts over all ranks, and `stream` is what a stream needs to continue."""

    epoch: int = 0
    samples: int = 0
    batches: int = 0
    stream: Any = None


class Batch(NamedTuple):
    """One of this rank's batches, and the position after it. The last of an epoch leads to the next one's start."""

    data: Any
    size: int
    position: Position

    @property
    def is_last(self) -> bool:
        return not self.position.samples


class BaseLoader(paddle.io.DataLoader):
    """Paddle reads ahead. Here that does not move the position, which counts only what the loop has been given."""

    batch_sampler: Any
    has_given_seed = False

    @cached_property
    def counts(self) -> BatchCounts:
        """What training loops have got from this loader."""
        return BatchCounts()

    @property
    def batch_index(self) -> int:
        """Where in its epoch the next loop over this loader starts: `enumerate(loader, loader.batch_index)`."""
        return self.position().batches

    def state_dict(self) -> dict[str, Any]:
        """The position in the data, for a checkpoint of your own."""
        return self.position_state(None)

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go to a position from `state_dict()`. One in other data is refused, and nothing changes."""
        self.stage_state(state_dict, reenters=False)()

    def position(self) -> Position:
        raise NotImplementedError

    def move_to(self, position: Position) -> None:
        raise NotImplementedError

    def requested_position(self) -> Position | None:
        """Return where `set_epoch` has put the loader, if no loop or load has moved it since."""
        raise NotImplementedError

    def in_current_data(self, saved: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return a saved position as the same share of an epoch of this loader's data."""
        return saved

    def batches_from(self, start: Position, ignores_signals: bool = False) -> Generator[Batch, None, None]:
        """Yield the rest of an epoch, without moving the loader."""
        raise NotImplementedError

    def position_state(self, updates: int | None) -> dict[str, Any]:
        """Return the position to save. The scheduler's `updates` tell training from a peek."""
        raise NotImplementedError

    def stage_state(self, saved: Mapping[str, Any], *, reenters: bool) -> Callable[[], None]:
        """Check a saved position, and return the function that goes to it.

        With `reenters`, a finished epoch comes once more, empty, for the sake of the code after its loop.
        """
        raise NotImplementedError

    def shared_settings(self) -> dict[str, Any]:
        """Return the settings that must be equal on all ranks."""
        raise NotImplementedError

    def _check_saved(self, saved: Mapping[str, Any], *, is_stream: bool) -> None:
        if saved.get("is_stream", False) != is_stream:
            saved_kind = "a map-style dataset" if is_stream else "a stream"
            current_kind = "a stream" if is_stream else "a map-style dataset"
            raise ValueError(
                f"its position is in {saved_kind}, and this loader reads {current_kind}. "
                "Leave out loader= to start an epoch anew"
            )
        if self.has_given_seed and self.batch_sampler.seed != saved["seed"]:
            seeds = f"{saved['seed']}, not {self.batch_sampler.seed}"
            warnings.warn(
                f"the loader continues with the saved seed {seeds}; pass that seed to create_dataloader", stacklevel=2
            )


def transformed(sample: Any, transform: Callable[[Any], Any] | None) -> Any:
    # Transforms often write into their argument, which is the dataset's own object.
    return sample if transform is None else transform(copy.deepcopy(sample))


def collated(samples: Iterable[Any], collate: Callable[[list[Any]], Any] | None) -> Any:
    return (collate or default_collate_fn)(list(samples))
