"""A scheduler's saved position: its format, and how it carries over to another clock."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from ..config import values
from ..config.errors import Place, shown
from .plateau import Plateau, PlateauState

VERSION = 1
_STATE = Place(("scheduler state",))


@dataclass(frozen=True)
class TickSize:
    """What one step of a scheduler stands for. `num_iters` is None if it was built by hand, or does not need it."""

    iter_step: bool
    num_iters: int | None

    @property
    def ticks_per_epoch(self) -> int | None:
        return self.num_iters if self.iter_step or self.num_iters is None else 1

    @property
    def updates_per_tick(self) -> int:
        return 1 if self.iter_step else self.num_iters or 1

    def __str__(self) -> str:
        return f"{self.num_iters} updates an epoch" if self.iter_step else "one step an epoch"


def dump(position: int, rate: float, clock: TickSize, plateaus: Sequence[Plateau]) -> dict[str, Any]:
    return {
        "version": VERSION,
        "last_epoch": position,
        "last_lr": rate,
        **asdict(clock),
        "plateaus": [asdict(plateau.state) for plateau in plateaus],
    }


def read(
    state: Mapping[str, Any], clock: TickSize, plateaus: Sequence[Plateau], keeps_step: bool
) -> tuple[int, list[PlateauState]]:
    """Return the position on `clock`, and a state for each plateau. Nothing is changed.

    With `keeps_step` the position is after as many updates as were saved, and else after as many epochs.
    """
    values.mapping(state, _STATE)
    try:
        if "version" not in state:
            return _read_paddles(state, plateaus)
        if state["version"] != VERSION:
            problem = f"this release reads version {VERSION}, not {shown(state['version'])}; upgrade paddle_lr"
            raise _STATE.at("version").error(problem)
        return _position_on(clock, state, keeps_step), _plateau_states(state["plateaus"], len(plateaus))
    except KeyError as error:
        raise _STATE.at(*error.args).error("this key is missing") from None


def warn_if_clock_is_doubtful(state: Mapping[str, Any], clock: TickSize, rate: float) -> None:
    """Warn if an unconverted position has another rate than was saved. That is the only sign of a wrong clock."""
    is_converted = state.get("num_iters") is not None and clock.num_iters is not None
    is_doubtful = not is_converted and state.get("iter_step") != clock.iter_step
    if is_doubtful and not math.isclose(float(state.get("last_lr", rate)), rate, rel_tol=1e-6):
        _STATE.warn(
            f"the state was saved at the learning rate {state['last_lr']:g}, but step {state['last_epoch']} of this "
            f"schedule has {rate:g}; unless the config changed, one of the two schedulers counts epochs and the other "
            "updates. Check iter_step",
            "other",
        )


def _read_paddles(state: Mapping[str, Any], plateaus: Sequence[Plateau]) -> tuple[int, list[PlateauState]]:
    if not isinstance(state["last_epoch"], numbers.Integral):
        raise _STATE.at("last_epoch").error(
            f"expected a whole number of steps, got {shown(state['last_epoch'])}. PaddleVideo saves fractional "
            "epochs: replace the value with round(last_epoch * num_iters)"
        )
    saved = []
    if plateaus and "num_bad_epochs" in state:
        reductions = plateaus[0].reductions_to(float(state["last_lr"]))
        saved = [{**state, "reductions": reductions}]
    return _count(state, "last_epoch"), _plateau_states(saved, len(plateaus))


def _position_on(clock: TickSize, state: Mapping[str, Any], keeps_step: bool) -> int:
    position = _count(state, "last_epoch")
    num_iters = None if state["num_iters"] is None else _count(state, "num_iters", minimum=1)
    saved = TickSize(values.flag(state["iter_step"], _STATE.at("iter_step")), num_iters)
    if keeps_step and saved.num_iters is not None:
        return position * saved.updates_per_tick // clock.updates_per_tick
    old = saved.ticks_per_epoch
    new = clock.ticks_per_epoch
    if old is None or new is None or old == new:
        return position
    converted = position * new // old
    _STATE.warn(
        f"saved with {saved} and loaded with {clock}: epoch {position / old:g} continues at step {converted}. "
        "To keep the step instead, give the run max_steps",
        "other",
    )
    return converted


def _plateau_states(saved: Any, count: int) -> list[PlateauState]:
    entries = values.list_of(values.mapping)(saved, _STATE.at("plateaus"))
    if len(entries) != count:
        _STATE.warn(
            f"the state has {len(entries)} histories of ReduceOnPlateau and the schedule needs {count}, so none is "
            "restored; to keep them, resume with the old schedule",
            "other",
        )
        return [PlateauState()] * count
    return [_plateau_state(entry) for entry in entries]


def _plateau_state(entry: Mapping[str, Any]) -> PlateauState:
    return PlateauState(
        _count(entry, "reductions"),
        None if entry["best"] is None else float(entry["best"]),
        _count(entry, "num_bad_epochs"),
        _count(entry, "cooldown_counter"),
    )


def _count(state: Mapping[str, Any], key: str, minimum: int = 0) -> int:
    return values.whole(minimum)(state[key], _STATE.at(key))
