"""The moving average of the weights: a section's `ema`, and `EMA`."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Optional

import paddle

from ..config import values
from ..config.errors import argument, shown
from ..paddle_internals.dtypes import as_array, is_half
from ..paddle_internals.gradients import outside_auto_cast
from ..paddle_internals.layers import holds_statistics, running_mean_of, running_statistics_of
from ..paddle_internals.ops import cast, copy_of, copy_to
from ..paddle_internals.sharding import are_plain, has_temporary_slices, local_tensor, may_be_sliced, placed_like
from .engine import proof, tensor_ops
from .engine.backends import require_kernel
from .engine.buckets import Bucket, Plan
from .engine.fused import FusedStep
from .engine.parameter_state import ParameterState, layout_of
from .engine.rule import Rule
from .engine.survey import Survey, are_same
from .kernels.arguments import Shared
from .kernels.formula import AVERAGE, Share
from .settings.names import Model, ModelIndex
from .splits import Splits
from .state import EMA_SLOTS, Commit, TensorState
from .swapping import require_training_weights
from .writes import Loads

_RULE = Rule(AVERAGE, lambda numbers, **_: (Share(0), numbers))
_AVERAGE, _UPDATES = EMA_SLOTS
_NOTHING: frozenset[paddle.Tensor] = frozenset()
MasterOf = Callable[[paddle.Tensor], Optional[paddle.Tensor]]


def _no_master(parameter: paddle.Tensor) -> None:
    return None


class _Rest:
    """Moves the averages that no optimizer's kernel has `done`. It keeps its plan between updates."""

    def __init__(
        self, done: frozenset[paddle.Tensor], states: Mapping[paddle.Tensor, ParameterState], is_fused: bool
    ) -> None:
        self.done = done
        self.wholes = [whole for whole in states if whole not in done]
        self._states = [states[whole] for whole in self.wholes]
        self._is_fused = is_fused
        self._seen: list[Any] = []

    def __getstate__(self) -> dict[str, Any]:
        """A copy has other tensors, so it makes its own plan."""
        return {**vars(self), "_seen": [], "_plan": None, "_kernels": None}

    def move_towards(self, weights: Sequence[paddle.Tensor], share: float) -> None:
        survey = self._survey(weights)
        if [*survey.fingerprints, survey.addresses.tobytes()] != self._seen:
            for state, weight in zip(self._states, weights):
                _move_beside(state, weight)
            survey = self._survey(weights)
            self._plan = Plan(self._states, survey, multi_precision=False)
            self._kernels = FusedStep(self._plan) if self._is_fused and self._plan.states else None
            self._seen = [*survey.fingerprints, survey.addresses.tobytes()]
        buckets = [Bucket.of(Share(share), *part) for part in self._plan.shares(survey)]
        for bucket in buckets:
            (proof if self._is_fused else tensor_ops).prove(bucket)
        if self._kernels:
            self._kernels.point_to(survey)
            self._kernels.step(buckets, Shared())
        else:
            tensor_ops.step(buckets)

    def _survey(self, weights: Sequence[paddle.Tensor]) -> Survey:
        return Survey([state.parameter for state in self._states], weights).contiguous()


def _move_beside(average: ParameterState, weight: paddle.Tensor) -> bool:
    """Follow a weight that has gone to another device or dtype, and say whether it has."""
    before = average.parameter
    if str(weight.place) != str(before.place):
        average.parameter = copy_to(before, weight.place)
    average.parameter = cast(average.parameter, layout_of(weight, weight, False).real)
    return average.parameter is not before


class Average:
    """Keeps a moving average of each tensor, from the first `start` that names the tensor.

    It covers what this rank updates, which under sharding is some of the tensors, or slices of them.

    Attributes:
        revision: Changes whenever a tensor gets another average, or its first.
    """

    is_in_model = False

    def __init__(
        self, model: ModelIndex, decay: float, warmup: bool, is_fused: bool, frozen: Collection[Any] = ()
    ) -> None:
        self.statistics: set[paddle.Tensor] = set()
        for _, layer, _ in model.layers:
            if running_mean_of(layer) is None or not holds_statistics(layer):
                self.statistics.update(running_statistics_of(layer))
        parameters = model.parameters.values()
        self.tensors = [tensor for tensor in parameters if tensor in self.statistics or tensor not in frozen]
        self.decay = decay
        self.warmup = warmup
        self.updates = 0
        self._is_fused = is_fused
        self._splits = Splits(parameters)
        self._covered = set(self.tensors)
        # The `parameter` of each state is the average. The engine updates it, with the weight as its gradient.
        self._states: dict[paddle.Tensor, ParameterState] = {}
        self._news: set[Loads] = set()
        self._loads = {tensor: Loads(tensor, news=self._news) for tensor in self.tensors}
        self._slices: dict[paddle.Tensor, paddle.Tensor] = {}
        self._placements: dict[paddle.Tensor, Any] = {}
        self._unstarted = list(self.tensors)
        self._last_started: list[paddle.Tensor] = []
        self._left_to_kernel = _NOTHING
        self._rest = _Rest(_NOTHING, {}, is_fused)
        self._rest_revision = 0
        self.revision = 0

    def start(self, tensors: Iterable[paddle.Tensor], master_of: MasterOf = _no_master) -> None:
        """Start the averages of these parameters or slices, where they have none yet.

        `master_of` returns a 16-bit parameter's master weight, if it has one.
        """
        tensors = list(tensors)
        if are_same(tensors, self._last_started):
            return
        for tensor in tensors:
            whole = self._register(tensor)
            if whole not in self._states and whole in self._covered:
                weight = self._weight(whole, master_of)
                average = copy_of(weight).astype(layout_of(weight, weight, False).real)
                self._states[whole] = ParameterState(average, _RULE)
                self._loads[whole].saw_update()
                self.revision += 1
        self._last_started = tensors

    def start_all(self, master_of: MasterOf = _no_master) -> None:
        changing = [tensor for tensor in self._unstarted if not tensor.stop_gradient or tensor in self.statistics]
        if changing:
            self.start(changing, master_of)
            self._unstarted = [tensor for tensor in self._unstarted if tensor not in self._states]

    def follow_loads(self) -> None:
        """Restart the averages of weights that have been loaded."""
        for loads in [loads for loads in self._news if loads.is_pending and loads.parameter in self._states]:
            weight = self._weight(loads.parameter, _no_master)
            state = self._states[loads.parameter]
            self.revision += _move_beside(state, weight)
            loads.restart(state.parameter, weight)

    def _register(self, tensor: paddle.Tensor) -> paddle.Tensor:
        """Remember how the tensor is sliced or placed, and return its whole parameter."""
        whole = self._splits.whole(tensor)
        if whole is not tensor:
            if not has_temporary_slices(whole):
                self._slices[whole] = tensor
        elif tensor.is_dist():
            self._placements[whole] = tensor.placements
        return whole

    def _local(self, whole: paddle.Tensor) -> paddle.Tensor:
        return self._slices[whole] if whole in self._slices else local_tensor(whole)

    def _weight(self, whole: paddle.Tensor, master_of: MasterOf) -> paddle.Tensor:
        """Return this rank's part of a weight, or of its master weight if it has one."""
        if whole in self._placements:
            master = master_of(whole) if is_half(whole) else None
            return placed_like(whole if master is None else master, self._placements[whole])
        weight = self._local(whole)
        master = master_of(whole) if weight.element_size() == 2 else None
        return weight if master is None else master

    @property
    def _share(self) -> float:
        number = self.updates + 1
        decay = min(self.decay, number / (number + 9)) if self.warmup else self.decay
        return 1 - decay

    def tensors_for(self, states: Sequence[ParameterState]) -> list[paddle.Tensor]:
        """Return the averages of an optimizer's parameters, for a kernel that writes to them as it updates those."""
        averages = []
        for state in states:
            average = self._states[state.whole]
            _move_beside(average, state.parameter)
            if average.parameter.shape != state.shape:
                raise state.refusal("no longer has the shape of its average; build a new optimizer")
            averages.append(average.parameter)
        return averages

    def leave_to_kernel(self, parameters: frozenset[paddle.Tensor]) -> float:
        """Return the share by which a kernel moves these averages. The next `advance` moves only the others."""
        self._left_to_kernel = parameters
        return self._share

    def advance(self, master_of: MasterOf = _no_master) -> None:
        done = self._left_to_kernel
        self._left_to_kernel = _NOTHING
        if self._rest.done is not done or self._rest_revision != self.revision:
            self._rest = _Rest(done, self._states, self._is_fused)
            self._rest_revision = self.revision
        wholes = self._rest.wholes
        if wholes:
            are_weights = not self._slices and are_plain(wholes) and 2 not in map(paddle.Tensor.element_size, wholes)
            with paddle.no_grad(), outside_auto_cast():
                weights = wholes if are_weights else [self._weight(whole, master_of) for whole in wholes]
                self._rest.move_towards(weights, self._share)
        for loads in self._news:
            if loads.parameter in self._states:
                loads.saw_update()
        self._news.clear()
        self.updates += 1

    def averages(self) -> Iterator[tuple[paddle.Tensor, paddle.Tensor]]:
        """Yield each parameter with its average.

        After a load, only an update restarts an average for good, so the old weights may still be put back.
        """
        for whole, state in self._states.items():
            average = state.parameter
            if self._loads[whole].is_pending:
                average = self._loads[whole].restarted(average, self._weight(whole, _no_master))
            yield whole, average

    def slots(self) -> TensorState:
        """Return the averages as a part of an optimizer's state."""
        return {
            tensor: {
                _AVERAGE: average,
                _UPDATES: paddle.to_tensor([self.updates], "float64", paddle.CPUPlace()),
            }
            for tensor, average in self.averages()
        }

    def stage_slots(self, saved: TensorState, has_other_state: bool) -> Commit:
        """Check what `slots` gave. Nothing changes until the result is called."""
        if any(slots.keys() != {_AVERAGE, _UPDATES} for slots in saved.values()):
            raise ValueError(f"the state must have both `{_AVERAGE}` and `{_UPDATES}` for a parameter, or neither")
        if has_other_state and not saved:
            warnings.warn(
                "the saved state has no `ema`, so the average starts anew at the weights; "
                "expect it to cover only the updates from here on",
                stacklevel=2,
            )
        updates = max((int(as_array(slots[_UPDATES]).item()) for slots in saved.values()), default=0)
        return self.stage({tensor: slots[_AVERAGE] for tensor, slots in saved.items()}, updates)

    def stage(self, averages: Mapping[paddle.Tensor, Any], updates: int) -> Callable[[], None]:
        """Check a state, by parameters or slices. Nothing changes until the result is called."""
        for tensor, saved in averages.items():
            shape = list(saved.shape)
            if shape != local_tensor(tensor).shape and not (len(shape) == 1 and may_be_sliced(tensor)):
                raise ValueError(
                    f"{tensor.name} has the shape {tensor.shape}, but its average has {shape}; "
                    "create the EMA after the model is complete"
                )

        def commit() -> None:
            self._states = {}
            self.updates = updates
            self._last_started = []
            self._unstarted = list(self.tensors)
            self._rest = _Rest(_NOTHING, {}, self._is_fused)
            self.revision += 1
            for tensor, saved in averages.items():
                average = copy_to(saved, local_tensor(tensor).place)
                self._states[self._register(tensor)] = ParameterState(average, _RULE)
            for whole in self._states:
                if whole not in self._loads:  # The saved run did not freeze it.
                    self._loads[whole] = Loads(whole, news=self._news)
                self._loads[whole].saw_restore()

        return commit


class EMA(Average):
    """An exponential moving average of a model's weights and BatchNorm statistics, kept in float32.

        average = decay * average + (1 - decay) * weight

    It starts at the weights, and again when other weights are loaded. Parameters with `stop_gradient` are not copied.
    In a config, the section's key `ema` does all this for you.

    Args:
        model: A layer, or a mapping or list of layers.
        decay: The share of the average that stays at each update.
        warmup: At update `n`, use `min(decay, n / (n + 9))`, so that the first weights are soon forgotten.
        fused: Update all tensors in one pass, with Numba or CUDA.

    Example:
        >>> import paddle, paddle_lr
        >>> model = paddle.nn.Linear(2, 2)
        >>> ema = paddle_lr.EMA(model, 0.75, warmup=False)
        >>> model.bias.set_value(paddle.ones([2]))
        >>> ema.update()
        >>> with paddle_lr.averaged_weights(ema):
        ...     model.bias.tolist()
        [0.25, 0.25]
    """

    def __init__(self, model: Model, decay: float = 0.9999, *, warmup: bool = True, fused: bool = False) -> None:
        index = ModelIndex(model)
        warmup = values.flag(warmup, argument("warmup"))
        fused = values.flag(fused, argument("fused"))
        decay = values.below_one(decay, argument("decay"))
        super().__init__(index, decay, warmup, fused)
        self.named = index.parameters
        if self._is_fused and self.tensors:
            first = self.tensors[0]
            layout = layout_of(first, first, False)
            require_kernel(first.place, AVERAGE, layout._replace(parameter=layout.real))
        self.start_all()

    def update(self) -> None:
        """Call this after each update of the optimizer, but not after one that was skipped."""
        require_training_weights(self.tensors, "update the average")
        self.start_all()
        self.follow_loads()
        self.advance()

    def state_dict(self) -> dict[str, Any]:
        """`updates` is their number so far, and `averages` has a tensor for each name in the model."""
        averages = dict(self.averages())
        by_name = {name: averages[parameter] for name, parameter in self.named.items() if parameter in averages}
        return {"updates": self.updates, "averages": by_name}

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load an average. One that does not fit is refused, and nothing changes.

        Args:
            state_dict: The result of `state_dict()`.
        """
        if not {"updates", "averages"} <= state_dict.keys():
            raise ValueError(f"the state of an EMA has `updates` and `averages`; got {shown(list(state_dict))}")
        saved = state_dict["averages"]
        started = self.state_dict()["averages"]
        unmatched = (saved.keys() - self.named.keys()) or (started.keys() - saved.keys())
        if unmatched:
            raise ValueError(
                f"the state is for another model: only one of the two has {shown(sorted(unmatched))}. "
                "Load it with the model that it was saved from"
            )
        averages = {self.named[name]: average for name, average in saved.items()}
        commit = self.stage(averages, int(state_dict["updates"]))
        commit()
