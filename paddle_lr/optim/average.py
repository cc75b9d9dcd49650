"""The moving average of the weights: a section's `ema`, and `EMA`."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Optional

import paddle

from ..config import values
from ..config.errors import argument, shown
from ..paddle_internals.dtypes import is_half
from ..paddle_internals.gradients import outside_auto_cast
from ..paddle_internals.layers import holds_statistics, running_mean_of, running_statistics_of
from ..paddle_internals.ops import as_array, copy_of, copy_to
from ..paddle_internals.sharding import has_temporary_slices, local_tensor, may_be_sliced, placed_like
from .engine import fused as fused_step
from .engine import tensor_ops
from .engine.buckets import Bucket, ParameterState, layout_of
from .engine.rule import Rule
from .kernels.formula import AVERAGE, Share
from .settings.names import Model, ModelIndex
from .splits import Splits
from .state import EMA_SLOTS, Commit, TensorState
from .swapping import require_training_weights
from .writes import Loads

_RULE = Rule(AVERAGE, lambda numbers, **_: (Share(0), numbers))
_AVERAGE, _UPDATES = EMA_SLOTS
MasterOf = Callable[[paddle.Tensor], Optional[paddle.Tensor]]


class Average:
    """The average of a tensor starts at the first `start` that names it, and then goes on.

    It covers what this rank updates, which under sharding is some of the tensors, or slices of them.
    """

    is_in_model = False

    def __init__(
        self, model: ModelIndex, decay: float, warmup: bool, is_fused: bool, frozen: Collection[Any] = ()
    ) -> None:
        moving = [own for _, own, _ in model.layers if running_mean_of(own) is None or not holds_statistics(own)]
        self.statistics = {tensor for layer in moving for tensor in running_statistics_of(layer)}
        self.tensors = [own for own in model.parameters.values() if own in self.statistics or own not in frozen]
        self.decay, self.warmup, self.updates, self._is_fused = decay, warmup, 0, is_fused
        self._splits, self._covered = Splits(model.parameters.values()), set(self.tensors)
        self._slots: dict[paddle.Tensor, ParameterState] = {}
        self._loads = {tensor: Loads(tensor) for tensor in self.tensors}
        self._started_loads: list[Loads] = []  # Those of the slots, since a tensor is slow to look up.
        self._slices: dict[paddle.Tensor, paddle.Tensor] = {}
        self._placements: dict[paddle.Tensor, Any] = {}
        self._addresses: list[int] = []
        self._left_to_kernel: set[paddle.Tensor] = set()

    def start(self, tensors: Iterable[paddle.Tensor], master_of: MasterOf = lambda _: None) -> None:
        """For parameters, or slices of them. `master_of` gives a 16-bit parameter's master weight, if it has one."""
        for tensor in tensors:
            if (whole := self._noted(tensor)) not in self._slots and whole in self._covered:
                weight = self._weight(whole, master_of)
                self._slots[whole] = ParameterState(
                    copy_of(weight).astype(layout_of(weight, weight, False).real), _RULE
                )
                self._loads[whole].saw_update()
                self._started_loads.append(self._loads[whole])

    def start_all(self, master_of: MasterOf = lambda _: None) -> None:
        self.start((own for own in self.tensors if not own.stop_gradient or own in self.statistics), master_of)

    def follow_model(self) -> None:
        """The model may have gone to another device or dtype, or have been loaded with other weights."""
        tensors = [self._local(whole) for whole in self._slots]
        if self._addresses != (addresses := list(map(paddle.Tensor.data_ptr, tensors))):
            for tensor, slot in zip(tensors, self._slots.values()):
                if str(tensor.place) != str(slot.parameter.place):
                    slot.parameter = copy_to(slot.parameter, tensor.place)
                if (real := getattr(paddle, layout_of(tensor, tensor, False).real)) != slot.parameter.dtype:
                    slot.parameter = slot.parameter.astype(real)
            self._addresses = addresses
        for loads in self._started_loads:
            if loads.is_pending:
                whole = loads.parameter
                loads.restart(self._slots[whole].parameter, self._weight(whole, lambda _: None))

    def _noted(self, tensor: paddle.Tensor) -> paddle.Tensor:
        """Its parameter."""
        if (whole := self._splits.whole(tensor)) is not tensor:
            if not has_temporary_slices(whole):
                self._slices[whole] = tensor
        elif tensor.is_dist():
            self._placements[whole] = tensor.placements
        return whole

    def _local(self, whole: paddle.Tensor) -> paddle.Tensor:
        return self._slices[whole] if whole in self._slices else local_tensor(whole)

    def _weight(self, whole: paddle.Tensor, master_of: MasterOf) -> paddle.Tensor:
        is_placed = whole in self._placements
        weight = whole if is_placed else self._local(whole)
        if (is_half(weight) if is_placed else weight.element_size() == 2) and (master := master_of(whole)) is not None:
            weight = master
        return placed_like(weight, self._placements[whole]) if is_placed else weight

    @property
    def _share(self) -> float:
        number = self.updates + 1
        return 1 - (min(self.decay, number / (number + 9)) if self.warmup else self.decay)

    def leave_to_kernel(self, buckets: Sequence[Bucket]) -> fused_step.Averages:
        """A fused step moves the averages of its parameters, and the next `advance` only the others."""
        averages = {own.whole: self._slots[own.whole].parameter for bucket in buckets for own in bucket.states}
        self._left_to_kernel = set(averages)
        return fused_step.Averages(averages, self._share)

    def advance(self, master_of: MasterOf = lambda _: None) -> None:
        buckets: dict[Any, Bucket] = {}
        done, self._left_to_kernel = self._left_to_kernel, set()
        with paddle.no_grad(), outside_auto_cast():
            for tensor, slot in self._slots.items():
                if not done or tensor not in done:
                    weight = self._weight(tensor, master_of)
                    slot.follow(weight := weight if weight.is_contiguous() else weight.contiguous(), False)
                    if slot.size:
                        bucket = buckets.get(slot.kind) or buckets.setdefault(
                            slot.kind, Bucket(Share(self._share), [], [])
                        )
                        bucket.states.append(slot)
                        bucket.gradients.append(weight)
            engine: Any = fused_step if self._is_fused else tensor_ops
            for bucket in buckets.values():
                engine.prove(bucket.states[0])
            engine.step(list(buckets.values()))
        for loads in self._started_loads:
            loads.saw_update()
        self.updates += 1

    def averages(self) -> Iterator[tuple[paddle.Tensor, paddle.Tensor]]:
        """Only an update restarts them for good, so the old weights may still be put back."""
        for whole, slot in self._slots.items():
            average = slot.parameter
            if self._loads[whole].is_pending:
                average = self._loads[whole].restarted(average, self._weight(whole, lambda _: None))
            yield whole, average

    def slots(self) -> TensorState:
        """Return the averages as a part of an optimizer's state."""
        return {
            tensor: {_AVERAGE: average, _UPDATES: paddle.to_tensor([self.updates], "float64", paddle.CPUPlace())}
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
        return self.staged({tensor: slots[_AVERAGE] for tensor, slots in saved.items()}, updates)

    def staged(self, averages: Mapping[paddle.Tensor, Any], updates: int) -> Callable[[], None]:
        """Check a state, by parameters or slices. Nothing changes until the result is called."""
        for tensor, saved in averages.items():
            shape = list(saved.shape)
            if shape != local_tensor(tensor).shape and not (len(shape) == 1 and may_be_sliced(tensor)):
                raise ValueError(
                    f"{tensor.name} has the shape {tensor.shape}, but its average has {shape}; "
                    "create the EMA after the model is complete"
                )

        def commit() -> None:
            self._slots, self.updates, self._addresses = {}, updates, []
            for tensor, saved in averages.items():
                self._slots[self._noted(tensor)] = ParameterState(copy_to(saved, local_tensor(tensor).place), _RULE)
            for whole in self._slots:
                if whole not in self._loads:  # The saved run did not freeze it.
                    self._loads[whole] = Loads(whole)
                self._loads[whole].saw_restore()
            self._started_loads = [self._loads[whole] for whole in self._slots]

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
        index, flags = (
            ModelIndex(model),
            (values.flag(warmup, argument("warmup")), values.flag(fused, argument("fused"))),
        )
        super().__init__(index, values.below_one(decay, argument("decay")), *flags)
        self.named = index.parameters
        if self._is_fused and self.tensors:
            first = self.tensors[0]
            layout = layout_of(first, first, False)
            fused_step.require_kernel(first.place, AVERAGE, layout._replace(parameter=layout.real))
        self.start_all()

    def update(self) -> None:
        """Call this after each update of the optimizer, but not after one that was skipped."""
        require_training_weights(self.tensors, "update the average")
        self.start_all()
        self.follow_model()
        self.advance()

    def state_dict(self) -> dict[str, Any]:
        """`updates` is their number so far, and `averages` has a tensor for each name in the model."""
        averages = dict(self.averages())
        return {"updates": self.updates, "averages": {n: averages[p] for n, p in self.named.items() if p in averages}}

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load an average. One that does not fit is refused, and nothing changes.

        Args:
            state_dict: The result of `state_dict()`.
        """
        if not {"updates", "averages"} <= state_dict.keys():
            raise ValueError(f"the state of an EMA has `updates` and `averages`; got {shown(list(state_dict))}")
        saved, started = state_dict["averages"], self.state_dict()["averages"]
        if others := (saved.keys() - self.named.keys()) or (started.keys() - saved.keys()):
            raise ValueError(
                f"the state is for another model: only one of the two has {shown(sorted(others))}. "
                "Load it with the model that it was saved from"
            )
        self.staged({self.named[name]: own for name, own in saved.items()}, int(state_dict["updates"]))()
