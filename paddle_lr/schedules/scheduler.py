"""The `LRScheduler` that owns the counter of a curve. Every named class is one of these."""

from __future__ import annotations

import functools
import inspect
import numbers
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar, get_type_hints

from paddle.optimizer.lr import LRScheduler

from ..config import values
from ..config.arguments import schema_of
from ..config.errors import Place, argument, shown
from ..config.timeline import Timeline
from . import state
from .curves import Curve
from .loop_watch import LoopWatch
from .plateau import Listener, distinct

_Class = TypeVar("_Class", bound=type)


class Construction(NamedTuple):
    """What `build_lr` tells a constructor besides its arguments.

    A nested mapping is left to the constructor around it, which alone knows how much of the run remains for it.
    """

    timeline: Timeline = Timeline()
    build_nested: Callable[[Mapping[str, Any], Place, Timeline], Any] | None = None


_BY_HAND = Construction()
# A user's class may construct one of ours, with `warmup="10%"` say, and has no argument to pass the run on. So this one
# variable reaches constructors from outside, and they hand it to all that they call.
_construction = ContextVar("construction", default=_BY_HAND)
current_construction = _construction.get


@contextmanager
def during(construction: Construction) -> Iterator[None]:
    token = _construction.set(construction)
    try:
        yield
    finally:
        _construction.reset(token)


class _WriteOnce:
    """A read-only argument. The curve is built only once, so a later assignment would silently do nothing."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __set__(self, scheduler: object, value: object) -> None:
        if self._name in vars(scheduler):
            raise AttributeError(f"{self._name} is fixed: build a new scheduler and give it this one's state_dict()")
        vars(scheduler)[self._name] = value


def checked_arguments(cls: _Class) -> _Class:
    """Check a scheduler's arguments by their annotations, and keep them as read-only attributes."""
    init = vars(cls)["__init__"]
    schema = schema_of(cls)
    signature = inspect.signature(init)
    kept = schema.parameters.keys() - {"last_epoch", "verbose", "num_iters"}

    @functools.wraps(init)
    def checked_init(self: object, *args: Any, **kwargs: Any) -> None:
        try:
            bound = signature.bind(self, *args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{type(self).__name__}(): {error}") from None
        vars(self).setdefault("_unwritten", schema.parameters.keys() - bound.arguments.keys())
        bound.apply_defaults()
        timeline = current_construction().timeline
        given = {key: schema.checked(key, bound.arguments[key], argument(key), timeline) for key in schema.parameters}
        for key in kept:
            vars(self).setdefault(key, given[key])
        init(self, **given)

    # help() shows the types without their checks.
    types = get_type_hints(init)
    parameters = signature.parameters.values()
    plain = [parameter.replace(annotation=types.get(parameter.name, parameter.empty)) for parameter in parameters]
    vars(checked_init).update(__signature__=signature.replace(parameters=plain), annotated_init=init)
    for key in kept:
        setattr(cls, key, _WriteOnce(key))
    cls.__init__ = checked_init  # type: ignore[misc]
    return cls


class Scheduler(LRScheduler):
    """The class of every scheduler that paddle_lr builds, for `isinstance` and type annotations.

    It is a `paddle.optimizer.lr.LRScheduler`. Get one from a builder or from `custom_lr`; the arguments of this class
    itself are internal. Those in `custom_lr` also take `last_epoch=k`, to start after `k + 1` steps, and `verbose`, to
    print each new learning rate.

    Attributes:
        iter_step: True if it is stepped after each update, and false if after each epoch.
        num_iters: The number of updates in an epoch, or None if that is not known.
        last_epoch: The number of steps so far.

    Example:
        >>> import paddle_lr
        >>> scheduler = paddle_lr.build_lr({"name": "WarmupLinear", "learning_rate": 0.4}, max_steps=4)
        >>> scheduler.step()
        >>> isinstance(scheduler, paddle_lr.Scheduler), scheduler
        (True, <WarmupLinear at step 1: learning rate 0.3>)
    """

    last_epoch: int
    iter_step = False
    num_iters: int | None = None
    # Elsewhere a float given to step() is most likely a metric, and would rewind the schedule.
    _takes_fractional_epochs = False
    # In a run that is given by max_steps, a resume keeps the step and not the epoch.
    _keeps_step = False
    loop_watch: LoopWatch | None = None
    # The arguments that were left at their defaults.
    _unwritten: Collection[str] = ()
    base_lr: Any = _WriteOnce("base_lr")

    def __init_subclass__(cls) -> None:
        if "get_lr" in vars(cls):
            raise TypeError(f"{cls.__name__}.get_lr would go unused: subclass paddle.optimizer.lr.LRScheduler instead")

    def __init__(
        self, curve: Curve, base_lr: float, last_epoch: int, verbose: bool, plateaus: Sequence[Listener] = ()
    ) -> None:
        # Paddle's constructors are not called: they hold the checks and the recursions that these classes replace.
        self.curve = curve
        self.plateaus = distinct(plateaus)
        self.first_step = last_epoch + 1
        self.__dict__.setdefault("base_lr", base_lr)
        self.verbose = verbose
        self._move_to(self.first_step)

    def __repr__(self) -> str:
        tick = "epoch" if self.num_iters and not self.iter_step else "step"
        return f"<{self.label} at {tick} {self.last_epoch}: learning rate {self.last_lr:.6g}>"

    @functools.cached_property
    def label(self) -> str:
        """Return the name to show. A wrapper sets this to the name of what it wraps."""
        return type(self).__name__

    def step(self, epoch: float | None = None) -> None:
        """Advance by one step, or jump to another.

        Args:
            epoch: The number of the step to jump to.
        """
        if epoch is None:
            position = self.last_epoch + 1
            self.last_lr = self.curve.at(position)
            self.last_epoch = position
            if self.verbose:
                self._report()
        elif not isinstance(epoch, numbers.Integral) and not self._takes_fractional_epochs:
            raise TypeError(f"step() takes a whole step number, not {shown(epoch)}; report a metric with observe()")
        else:
            self._move_to(values.non_negative(epoch, Place(("epoch",))))

    def get_lr(self) -> float:
        """The current learning rate. Calling the scheduler gives the same."""
        return self.curve.at(self.last_epoch)

    def lr_at(self, n: int) -> float:
        """The learning rate at any step. Nothing changes. `ReduceOnPlateau` counts at its current learning rate.

        Args:
            n: The number of calls of `step()` on a newly built scheduler.
        """
        if type(n) is not int or n < 0:
            n = values.whole(0)(n, Place(("n",)))
        return self.curve.at(self.first_step + n)

    def observe(self, metric: Any) -> None:
        """Give a validation metric to every `ReduceOnPlateau` in the schedule. The learning rate changes at once.

        Args:
            metric: A number, or a tensor of one number.
        """
        value = float(metric.item() if hasattr(metric, "item") else metric)
        for plateau, since, until in self.plateaus:
            if since <= self.last_epoch < until:
                plateau.observe(value)
        if self.plateaus and self.get_lr() != self.last_lr:
            self._move_to(self.last_epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position in the schedule, as plain JSON data. It does not hold the arguments."""
        plateaus = [listener.plateau for listener in self.plateaus]
        return state.dump(self.last_epoch, self.last_lr, self._tick_size(), plateaus)

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go to the saved position. The learning rate there comes from this scheduler's arguments.

        Args:
            state_dict: The result of `state_dict()`, of one of our schedulers or of Paddle's.
        """
        self.stage_state(state_dict)()
        state.warn_if_clock_is_doubtful(state_dict, self._tick_size(), self.last_lr)

    set_dict = set_state_dict

    def stage_state(self, state_dict: Mapping[str, Any]) -> Callable[[], None]:
        """Check a state, and give the function that goes there."""
        plateaus = [listener.plateau for listener in self.plateaus]
        position, plateau_states = state.read(state_dict, self._tick_size(), plateaus, self._keeps_step)

        def restore() -> None:
            for plateau, plateau_state in zip(plateaus, plateau_states):
                plateau.restore(plateau_state)
            self._move_to(position)

        return restore

    def _check_end_rate(self, start: float, end: float, end_key: str) -> None:
        """Check that a decay ends below its start. A default end may lie above the small rates of fine-tuning."""
        place = argument(end_key)
        if end_key in self._unwritten and end and end >= start:
            raise place.error(
                f"is not written, and its default {end:g} is not below the learning rate {start:g}, so there would "
                f"be no decay; write `{end_key}: 0`, or the learning rate at which to end"
            )
        if end > start:
            place.warn(
                f"the learning rate rises from {start:g} to {end:g}; set {end_key} lower for a decay",
                "rising-rate",
                {place.path: 0},
            )

    def _tick_size(self) -> state.TickSize:
        return state.TickSize(self.iter_step, self.num_iters)

    def set_run(self, timeline: Timeline, all_curves: Iterable[Curve]) -> None:
        """Tell the outermost scheduler of a builder about the run, and start watching the loop."""
        self._keeps_step = timeline.max_steps is not None
        self.loop_watch = LoopWatch(all_curves, timeline.whole_updates)

    def _move_to(self, position: float) -> None:
        if self.loop_watch and position != self.last_epoch:
            self.loop_watch.saw_jump()
        self.last_lr = self.curve.at(position)
        self.last_epoch = int(position)
        if self.verbose:
            self._report()

    def _report(self) -> None:
        print(f"{type(self).__name__}: the learning rate at step {self.last_epoch} is {self.last_lr}")
