"""`Phases` and its presets. They count updates."""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import partial
from typing import Annotated, Any, Literal, Optional

from ..config import durations, values
from ..config.arguments import check_keys
from ..config.durations import Length, Span
from ..config.errors import Place, argument
from ..config.timeline import Timeline
from ..config.values import LastEpoch, Rate
from ..schedules.adapters import nested
from ..schedules.curves import Curve
from ..schedules.phases import MAX_PHASES, ONCE, SHAPES, Phase, Shape, Turn, lay_out
from ..schedules.plateau import Listener
from ..schedules.scheduler import Scheduler, checked_arguments, current_construction

_COMMON_KEYS = ("length", "repeat")
_SHAPE_KEYS = {"polynomial": ("power",), "inverse_sqrt": ("timescale",)}

Mappings = Annotated[Sequence[Mapping[str, Any]], values.list_of(values.mapping)]
Repeat = Annotated[Mapping[str, Any], values.mapping]


class _Phased(Scheduler):
    iter_step = True

    def _lay_out(
        self,
        base: float,
        phases: Sequence[Phase],
        last_epoch: int,
        verbose: bool,
        *,
        cycles: Sequence[Turn] = ONCE,
        total: Optional[Span] = None,
        place: Place,
    ) -> None:
        curve, plateaus = lay_out(base, phases, cycles, total, current_construction().timeline, place)
        Scheduler.__init__(self, curve, base, last_epoch, verbose, plateaus)


@checked_arguments
class Phases(_Phased):
    """Phases one after another. Each is a shape between two fractions of `learning_rate`, or another schedule.

    Args:
        learning_rate: What `from` and `to` are fractions of.
        phases: A list of mappings. Each has `shape`, `from` and `to`, or `schedule`, and may have `length` and
            `repeat`. The shapes are constant, linear, cosine, polynomial, exponential, sqrt and inverse_sqrt.
        repeat: A mapping with `times`, `length_factor` and `peak_factor`, to repeat all phases.

    Example:
        >>> from paddle_lr import custom_lr
        >>> custom_lr.Phases(1.0, [{"shape": "linear", "to": 0.5, "length": "10 steps"}]).lr_at(5)
        0.75
    """

    def __init__(
        self,
        learning_rate: Optional[Rate] = None,
        phases: Mappings = (),
        repeat: Optional[Repeat] = None,
        last_epoch: LastEpoch = -1,
        verbose: bool = False,
    ) -> None:
        place = argument("phases")
        if not phases:
            raise place.error("needs at least one phase, such as {shape: cosine, to: 0}")
        has_shapes = any("schedule" not in phase for phase in phases)
        if has_shapes and learning_rate is None:
            raise argument("learning_rate").error("this key is missing; `from` and `to` are fractions of it")
        if not has_shapes and learning_rate is not None:
            argument("learning_rate").warn(
                "has no effect: every phase is a schedule, with learning rates of its own. Remove it", "no-effect"
            )
        base = learning_rate or 0.0
        timeline = current_construction().timeline
        read = [_phase(phase, base, last_epoch, place.at(index), timeline) for index, phase in enumerate(phases)]
        self._lay_out(base, read, last_epoch, verbose, cycles=_turns(repeat, argument("repeat")), place=place)


def _phase(cfg: Mapping[str, Any], base: float, last_epoch: int, place: Place, timeline: Timeline) -> Phase:
    if "schedule" in cfg:
        check_keys(cfg, ("schedule", *_COMMON_KEYS), (), place)
        body: Any = partial(_schedule, cfg["schedule"], place, last_epoch)
    else:
        body = _shape(cfg, base, place, timeline)
    length = None
    if cfg.get("length") is not None:
        length = durations.span_with_unit(cfg["length"], place.at("length"), timeline)
    return Phase(body, length, place, _turns(cfg.get("repeat"), place.at("repeat")))


def _schedule(
    cfg: Any, place: Place, last_epoch: int, first: int, length: Optional[int]
) -> tuple[Curve, Sequence[Listener]]:
    inner = nested(cfg, place.at("schedule"), last_epoch, first, length)
    return inner.curve, inner.plateaus


def _shape(cfg: Mapping[str, Any], base: float, place: Place, timeline: Timeline) -> Shape:
    keys = ("shape", "schedule", "from", "to", *_COMMON_KEYS)
    if "shape" not in cfg:
        check_keys(cfg, (*keys, "power", "timescale"), ["shape"], place)
    name = values.one_of(SHAPES, cfg["shape"], place.at("shape"), "shape")
    required = ["to"] if name == "exponential" else []
    check_keys(cfg, (*keys, *_SHAPE_KEYS.get(name, ())), required, place)
    start = base * values.rate(cfg["from"], place.at("from")) if "from" in cfg else None
    end = base * values.rate(cfg["to"], place.at("to")) if "to" in cfg else None
    if name == "constant":
        if end not in (None, start):
            raise place.at("to").error("a constant phase stays where it starts; give its level as `from`")
        return Shape(name, start)
    if name == "inverse_sqrt":
        if "timescale" in cfg and end is not None:
            raise place.at("timescale").error("follows from `to`; keep one of them")
        measure = durations.Measure(counts_epochs=False, may_be_zero=False)
        timescale = measure(cfg["timescale"], place.at("timescale"), timeline) if "timescale" in cfg else None
        return Shape(name, start, end, timescale=timescale)
    if end is None and start == 0 and base:
        raise place.at("to").error("this key is missing; a phase from 0 must say where it goes")
    return Shape(name, start, end or 0.0, values.positive(cfg.get("power", 1.0), place.at("power")))


def _turns(cfg: Any, place: Place) -> Sequence[Turn]:
    if cfg is None:
        return ONCE
    check_keys(values.mapping(cfg, place), ("times", "length_factor", "peak_factor"), ["times"], place)
    times = values.whole(1)(cfg["times"], place.at("times"))
    if times > MAX_PHASES:
        raise place.at("times").error(f"must be at most {MAX_PHASES:,}, got {times:,}")
    stretch = float(values.positive(cfg.get("length_factor", 1), place.at("length_factor")))
    height = float(values.positive(cfg.get("peak_factor", 1), place.at("peak_factor")))
    try:
        return [Turn(Fraction(stretch**turn), height**turn) for turn in range(times)]
    except OverflowError:
        raise place.error(
            f"the factors overflow within {times} rounds; use fewer rounds, or factors closer to 1"
        ) from None


class _Preset(_Phased):
    def _warm_up_then(
        self, peak: float, warmup: Span, rest: Sequence[Phase], total: Optional[Span], last_epoch: int, verbose: bool
    ) -> None:
        ramp = Phase(Shape("linear", 0.0, peak), warmup, argument("warmup"))
        self._lay_out(peak, [ramp, *rest], last_epoch, verbose, total=total, place=argument())


@checked_arguments
class _WarmupDecay(_Preset):
    _shape: str

    def __init__(
        self,
        learning_rate: Rate,
        warmup: Span = 0,
        min_lr: Rate = 0,
        total: Optional[Span] = None,
        last_epoch: LastEpoch = -1,
        verbose: bool = False,
    ) -> None:
        self._check_end_rate(learning_rate, min_lr, "min_lr")
        decay = Phase(Shape(self._shape, end=min_lr), None, argument())
        self._warm_up_then(learning_rate, warmup, [decay], total, last_epoch, verbose)


class WarmupCosine(_WarmupDecay):
    """A line from 0 to `learning_rate`, then a cosine to `min_lr` at the end of the run, or at `total`.

    Args:
        learning_rate: The learning rate at the end of the warm-up.
        warmup: The length of the warm-up: a duration such as `10%`, or a whole number of steps.
        min_lr: The learning rate at the end of the decay.
        total: The length of the schedule, with the warm-up. By default, that of the run.

    Example:
        >>> from paddle_lr import custom_lr
        >>> custom_lr.WarmupCosine(1.0, warmup=10, total=110).lr_at(60)
        0.5
    """

    _shape = "cosine"


class WarmupLinear(_WarmupDecay):
    """A line from 0 to `learning_rate`, then another to `min_lr` at the end of the run, or at `total`.

    Args:
        learning_rate: The learning rate at the end of the warm-up.
        warmup: The length of the warm-up: a duration such as `10%`, or a whole number of steps.
        min_lr: The learning rate at the end of the decay.
        total: The length of the schedule, with the warm-up. By default, that of the run.

    Example:
        >>> from paddle_lr import custom_lr
        >>> custom_lr.WarmupLinear(1.0, warmup=10, total=110).lr_at(60)
        0.5
    """

    _shape = "linear"


@checked_arguments
class WarmupStableDecay(_Preset):
    """A line from 0 to `learning_rate`, which then stays, until a decay to `min_lr` ends the run.

    Args:
        learning_rate: The learning rate at the end of the warm-up.
        warmup: The length of the warm-up: a duration such as `10%`, or a whole number of steps.
        decay: The length of the decay, in the same forms.
        min_lr: The learning rate at the end of the decay.
        shape: The shape of the decay. `exponential` needs a `min_lr` above 0.
        total: The length of the schedule, with the warm-up. By default, that of the run.

    Example:
        >>> from paddle_lr import custom_lr
        >>> custom_lr.WarmupStableDecay(1.0, warmup=10, decay=20, total=100).lr_at(90)
        0.5
    """

    def __init__(
        self,
        learning_rate: Rate,
        warmup: Span,
        decay: Span,
        min_lr: Rate = 0,
        shape: Literal["linear", "cosine", "sqrt", "exponential"] = "linear",
        total: Optional[Span] = None,
        last_epoch: LastEpoch = -1,
        verbose: bool = False,
    ) -> None:
        self._check_end_rate(learning_rate, min_lr, "min_lr")
        if shape == "exponential" and not min_lr:
            raise argument("min_lr").error("must be above 0 for an exponential decay")
        stable = Phase(Shape("constant"), None, argument())
        fall = Phase(Shape(shape, end=min_lr), decay, argument("decay"))
        self._warm_up_then(learning_rate, warmup, [stable, fall], total, last_epoch, verbose)


@checked_arguments
class InverseSqrt(_Preset):
    """A line from 0 to `learning_rate`, then learning_rate / sqrt(1 + (t - warmup) / (timescale or warmup)).

    Args:
        learning_rate: The learning rate at the end of the warm-up.
        warmup: The length of the warm-up: a duration such as `10%`, or a whole number of steps.
        timescale: As in the formula.

    Example:
        >>> from paddle_lr import custom_lr
        >>> custom_lr.InverseSqrt(1.0, warmup=10).lr_at(40)
        0.5
    """

    def __init__(
        self,
        learning_rate: Rate,
        warmup: Span,
        timescale: Optional[Length] = None,
        last_epoch: LastEpoch = -1,
        verbose: bool = False,
    ) -> None:
        decay = Phase(Shape("inverse_sqrt", timescale=timescale), None, argument())
        self._warm_up_then(learning_rate, warmup, [decay], None, last_epoch, verbose)
