"""From the losses of several batches, on several ranks, to one update."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import paddle

from ..distributed import ranks
from ..optim import sparse
from ..optim.apply_update import clear_gradients, finish_update, first_not_finite, step_optimizer
from ..optim.engine.optimizer import RuleOptimizer
from ..optim.settings.table import name_in, table_of, trained_by
from ..paddle_internals.accumulators import parameters_of
from ..paddle_internals.fleet import is_expert
from ..paddle_internals.gradients import (
    LARGEST_NORM,
    gradient_of,
    outside_auto_cast,
    scale_gradient,
    zero_gradient,
)
from ..paddle_internals.optimizers import (
    global_norm_limit,
    has_clip,
    has_fleets_global_clip,
    innermost,
    replaced,
    without_clip,
)
from ..paddle_internals.reducers import disarm
from ..paddle_internals.scalers import is_scaling, report_overflow, scale_of, unscale
from .reducers import DataParallel, Hybrid
from .running_statistics import RunningStatistics
from .wide_sums import WideSums

# No batch weighs more than this in a backward pass, as a large factor could overflow float16.
_HEAVIEST = 4
# A 16-bit sum of more batches would lose too much of each.
_MOST_IN_16_BITS = 8


class Outcome(NamedTuple):
    """`loss` and `norm` are None if no batch of the window counted.

    After a skip, `culprit` names the gradient that was not finite. With `may_be_overflow`, a lower scale may help.
    """

    is_applied: bool
    loss: float | None = None
    norm: float | None = None
    culprit: str = ""
    may_be_overflow: bool = False


class Accumulator:
    """The total count is known only at the end. Until then, the gradients are in units of one batch's count."""

    batches: int
    _unit: float
    _wide_sums: WideSums
    _is_updating: bool
    _losses: list[tuple[paddle.Tensor, float]]

    def __init__(self, layers: Sequence[paddle.nn.Layer], mode: DataParallel, scaler: Any, size: int) -> None:
        sublayers = [own for layer in layers for own in layer.sublayers(include_self=True)]
        self.statistics = RunningStatistics(sublayers)
        self._wrappers = [own for own in sublayers if isinstance(own, paddle.DataParallel)]
        self._mode, self._optimizer, self.size = mode, mode.optimizer, size
        mode.check_wrappers(sublayers)
        self._given_scaler = scaler
        self._reset()

    @property
    def _scaler(self) -> Any:
        return self._given_scaler if is_scaling(self._given_scaler) else None

    @property
    def has_scaler(self) -> bool:
        return self._scaler is not None

    @contextmanager
    def active(self) -> Iterator[None]:
        """The wrappers would average after every batch, and before the counts are known."""
        with ExitStack() as stack:
            for wrapper in self._wrappers:
                disarm(wrapper)
                stack.enter_context(wrapper.no_sync())
            stack.enter_context(replaced(innermost(self._optimizer), {"_is_in_run": True}))
            stack.callback(self._drop_window)
            clear_gradients(self._optimizer)  # Those of a trial pass before the loop.
            self.statistics.keep_finite()
            for method in ("step", "clear_grad"):
                stack.enter_context(self._reserved(method))
            yield

    @contextmanager
    def _reserved(self, method: str) -> Iterator[None]:
        """A line that is left from a hand-written loop would update twice, or lose a window's first batches."""
        attributes, original = vars(self._optimizer), getattr(self._optimizer, method)
        is_own = method in attributes

        def checked(*args: Any, **kwargs: Any) -> Any:
            if not self._is_updating and (method == "step" or self._losses):
                raise RuntimeError(f"run.backward() does optimizer.{method}() itself; remove that call from the loop")
            return original(*args, **kwargs)

        attributes[method] = checked
        try:
            yield
        finally:
            del attributes[method]
            if is_own:
                attributes[method] = original

    def add(self, loss: paddle.Tensor, count: float) -> None:
        if count:
            if count > _HEAVIEST * self._unit * self.size:
                if self._losses:
                    self._scale(self._unit / count)
                self._unit = count
            weight = count / (self._unit * self.size)
            weighted = loss if weight == 1 else loss * weight
            (weighted if self._scaler is None else self._scaler.scale(weighted)).backward()
            self._losses.append((loss.detach(), count))
            if self.size > _MOST_IN_16_BITS:
                self._wide_sums.take(trained_by(self._optimizer))
        self.batches += 1

    def update(self) -> Outcome:
        self._is_updating = True
        with paddle.no_grad(), outside_auto_cast():
            self.statistics.keep_finite()
            self._wide_sums.put_back()
            outcome = self._update(trained_by(self._optimizer))
        self._reset()
        return outcome

    def _update(self, parameters: list[paddle.Tensor]) -> Outcome:
        sums = [sum(count for _, count in self._losses), sum(loss.item() * count for loss, count in self._losses)]
        is_shared = ranks.are_connected()
        used = [gradient_of(parameter) is not None for parameter in parameters] if is_shared else []
        total, loss, *used_anywhere = ranks.summed([*sums, *used])
        if not total:
            return Outcome(False)
        if not any(used_anywhere if is_shared else (gradient_of(own) is not None for own in parameters)):
            raise ValueError("the loss depends on no parameter that this Run trains; compute it with the Run's model")
        factor = self._unit * self.size * paddle.distributed.get_world_size() / total
        if self._losses and factor != 1:
            self._scale(factor)
        if is_shared:
            self._average([own for own, is_used in zip(parameters, used_anywhere) if is_used and not is_expert(own)])
        if self._scaler:
            self._unscale(parameters)
        gradients = self._mode.gradients(parameters)
        fused_norm = self._fused_norm(gradients, parameters)
        norm = math.sqrt(self._mode.squared_norm(gradients, parameters)) if fused_norm is None else fused_norm
        # Without a clip, the square of a larger gradient would leave infinity in the optimizer's state.
        if not norm < (math.inf if has_clip(innermost(self._optimizer)) else LARGEST_NORM):
            return self._skip(loss / total, norm)
        with self._clipped(parameters, norm, fused_norm is not None), self._mode.stepping():
            is_applied = step_optimizer(self._optimizer, self._scaler)
        finish_update(self._optimizer, is_applied)
        return Outcome(is_applied, loss / total, norm)

    def _skip(self, loss: float, norm: float) -> Outcome:
        culprit = max(ranks.from_every_rank(first_not_finite(self._optimizer)), key=len)
        if not (scaler := self._scaler):
            clear_gradients(self._optimizer)
            return Outcome(False, loss, norm, culprit)
        may_be_overflow = math.isfinite(loss) and scaler.is_use_dynamic_loss_scaling() and scale_of(scaler) > 1
        report_overflow(scaler)
        with self._mode.stepping():
            finish_update(self._optimizer, step_optimizer(self._optimizer, scaler))
        return Outcome(False, loss, norm, culprit, may_be_overflow)

    def _unscale(self, parameters: list[paddle.Tensor]) -> None:
        gradients = self._mode.gradients(parameters)
        for parameter in sparse.sparse_parameters(list(gradients.items())):
            raise sparse.refusal(
                name_in(self._optimizer, parameter), "GradScaler cannot unscale", "train without a scaler"
            )
        if not self._mode.is_plain:
            return unscale(self._scaler, self._optimizer, gradients.values())
        for parameter in set(parameters_of(self._optimizer)).difference(parameters):
            parameter.clear_gradient(False)  # A frozen one's overflow would skip the update on its rank alone.
        self._scaler.unscale_(self._optimizer)

    def _clipped(self, parameters: list[paddle.Tensor], norm: float, is_fused: bool) -> AbstractContextManager[None]:
        """A clip by the norm that is already known need not compute it again. Fleet's is left to itself."""
        inner = innermost(self._optimizer)
        limit, table = global_norm_limit(inner), table_of(inner)
        is_one_norm = all(getattr(own, "need_clip", True) for own in parameters) and not (table and table.clip_groups)
        if is_one_norm and norm > LARGEST_NORM and has_fleets_global_clip(inner):
            self._scale(math.sqrt(LARGEST_NORM) / norm)
        if limit is None or not is_one_norm:
            return nullcontext()
        if is_fused:
            return replaced(inner, {"_known_norm": norm})
        if limit < norm:
            self._scale(limit / norm)
        return without_clip(inner)

    def _average(self, parameters: list[paddle.Tensor]) -> None:
        for parameter in parameters:
            if (gradient := gradient_of(parameter)) is None:
                zero_gradient(parameter)
            elif gradient.is_selected_rows():
                raise sparse.refusal(
                    name_in(self._optimizer, parameter), "Run cannot average over the ranks", "use one rank"
                )
        self._mode.average(parameters)

    def _fused_norm(
        self, gradients: dict[paddle.Tensor, paddle.Tensor], parameters: list[paddle.Tensor]
    ) -> float | None:
        """A fused optimizer takes it in one launch, and then clips within its step."""
        inner = innermost(self._optimizer)
        if not isinstance(inner, RuleOptimizer) or isinstance(self._mode, Hybrid) or any(map(is_expert, parameters)):
            return None
        return inner._fused_norm(list(gradients.values()))

    def _scale(self, factor: float) -> None:
        with paddle.no_grad(), outside_auto_cast():
            for gradient in map(gradient_of, trained_by(self._optimizer)):
                if gradient is not None:
                    scale_gradient(gradient, factor)
            self._wide_sums.scale(factor)

    def _drop_window(self) -> None:
        if self.batches:
            clear_gradients(self._optimizer)
        self._reset()

    def _reset(self) -> None:
        self.batches, self._unit, self._losses, self._is_updating = 0, 0.0, [], False
        self._wide_sums = WideSums()
