"""How the gradients of a run's ranks become their mean, without a wait for the device."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import paddle
import paddle.distributed as dist

from ..config.errors import shown
from ..distributed import ranks
from ..optim import sparse
from ..optim.engine.survey import Survey, are_same
from ..optim.history import pay_zeros
from ..optim.settings.table import name_in, trained_by, updated_by, updater_of
from ..paddle_internals import fleet, ops
from ..paddle_internals.accumulators import parameters_of
from ..paddle_internals.dtypes import widest_dtype
from ..paddle_internals.gradients import (
    gradient_dtype,
    gradient_of,
    has_main_gradient,
    multiply_gradient,
    outside_auto_cast,
    squares_of,
    take_gradient,
    zero_gradient,
)
from ..paddle_internals.optimizers import Gradients, replaced
from ..paddle_internals.sharding import sharding_of
from ..paddle_internals.wrappers import FLEET_MODELS, GROUP_SHARDED_MODELS, for_main_gradients
from .gradient_buckets import GradientBuckets
from .window import Window

Parameters = list[paddle.Tensor]


class Totals(NamedTuple):
    """The sums over all batches and ranks, and what settling has done to the reduced gradients."""

    total_count: float
    loss_sum: float
    are_gradients_kept: bool = True
    is_norm_stale: bool = False


def refuse_unsupported_parallelism(layers: Sequence[paddle.nn.Layer]) -> None:
    """Raise an error under a kind of parallelism for which there is no reducer."""
    sublayers = [sublayer for layer in layers for sublayer in layer.sublayers(include_self=True)]
    parameters = [parameter for layer in layers for parameter in layer.parameters()]
    modes = {
        "a pipeline, whose train_batch runs the loop": fleet.axis("pipe").size > 1,
        "sep_degree, under which fleet adds the gradients and does not average them": fleet.axis("sep").size > 1,
        "group_sharded_parallel": any(isinstance(sublayer, GROUP_SHARDED_MODELS) for sublayer in sublayers),
        "distributed tensors": any(parameter.is_dist() for parameter in parameters),
        "the sharding option tensor_fusion": fleet.sharding_option("tensor_fusion"),
        "the sharding option comm_overlap": fleet.sharding_option("comm_overlap"),
    }
    for mode, is_in_use in modes.items():
        if is_in_use:
            raise ValueError(f"Run does not work with {mode}; write the loop with from_config and save_checkpoint")


def reducer_for(optimizer: Any, layers: Sequence[paddle.nn.Layer]) -> Reducer:
    """Return the reducer that fits how the ranks divide the work."""
    has_main = [has_main_gradient(parameter) for parameter in trained_by(optimizer)]
    if any(has_main) and not all(has_main):
        raise ValueError("only some parameters have main_grad; wrap all that trains in MixPrecisionLayer")
    if any(has_main):
        optimizer = for_main_gradients(optimizer)
    if fleet.splits_the_model():
        return Hybrid(optimizer)
    if ranks.are_connected():
        return DataParallel(optimizer, not any(has_main), layers)
    return Reducer(optimizer, not any(has_main))


class Reducer:
    """The reducer for one rank, and the base of the others. An update calls `reduce`, and `settle` after its one read.

    If `is_plain`, each parameter's `grad` is what the optimizer will get.
    """

    def __init__(self, optimizer: Any, is_plain: bool) -> None:
        self.optimizer = optimizer
        self.is_plain = is_plain

    def check_wrappers(self, layers: Sequence[paddle.nn.Layer]) -> None:
        """Raise if a parameter would be trained apart on each rank."""

    def during_backward(self, window: Window) -> AbstractContextManager[None]:
        """Return the context for each batch's backward pass. A rank enters it also if it makes no pass."""
        return nullcontext()

    def reduce(self, window: Window, parameters: Parameters) -> list[paddle.Tensor]:
        """Make each gradient the mean over all batches and ranks. Return what must be read for `settle`."""
        window.wide_sums.put_back(parameters)
        if window.losses:
            window.change_unit(window.count, parameters)
        return [loss for loss, _ in window.losses]

    def settle(self, window: Window, parameters: Parameters, numbers: list[float]) -> Totals:
        return Totals(window.count, sum(loss * count for loss, (_, count) in zip(numbers, window.losses)))

    def gradients(self, parameters: Parameters) -> Gradients:
        """Return each parameter with the gradient that this rank's optimizer gets for it. Call it after `reduce`."""
        survey = Survey.of_parameters(parameters)
        if len(survey) < len(parameters) and pay_zeros(self.optimizer, parameters):
            return Survey.of_parameters(parameters)
        return survey

    def has_gradients(self, gradients: Gradients) -> bool:
        """Say whether any rank had a gradient. Call it after `settle`."""
        return bool(gradients)

    def squares(self, gradients: Gradients, are_shrunk: bool = False) -> list[paddle.Tensor]:
        """Return tensors that add up to the squared global norm. All ranks get the same, and skip the same updates."""
        updater = updater_of(self.optimizer)
        if updater and not updater.is_combined and not are_shrunk:
            in_one_launch = updater.first_member.squares_of(gradients)
            if in_one_launch is not None:
                return in_one_launch
        return squares_of((gradient for _, gradient in gradients), are_shrunk)

    def stepping(self) -> AbstractContextManager[None]:
        return nullcontext()


class _OfRanks(Reducer):
    """What the reducers for several ranks share. `_is_used` says whether any rank had a gradient in the last window."""

    _wrapper_classes: Any
    _wrapping: str
    _is_used = False

    def check_wrappers(self, layers: Sequence[paddle.nn.Layer]) -> None:
        wrapped = set()
        for layer in layers:
            for sublayer in layer.sublayers(include_self=True):
                if isinstance(sublayer, self._wrapper_classes):
                    wrapped.update(sublayer.parameters())
        unwrapped = [parameter for parameter in trained_by(self.optimizer) if parameter not in wrapped]
        if unwrapped:
            raise ValueError(
                f"there are {paddle.distributed.get_world_size()} ranks, but {self._names(unwrapped)} "
                f"would be trained apart on each; pass the model as {self._wrapping}"
            )

    @property
    def _some_parameter(self) -> paddle.Tensor:
        """It tells the device, also if nothing trains."""
        return parameters_of(self.optimizer)[0]

    def has_gradients(self, gradients: Gradients) -> bool:
        return self._is_used

    def _refuse_sparse(self, parameters: Parameters) -> None:
        found = sparse.sparse_parameters(Survey.of_parameters(parameters))
        if found:
            raise sparse.refusal(name_in(self.optimizer, found[0]), "Run cannot average over the ranks", "use one rank")

    def _names(self, parameters: Parameters) -> str:
        return shown([name_in(self.optimizer, parameter) for parameter in parameters])


class DataParallel(_OfRanks):
    """The reducer for `paddle.DataParallel`. The ranks add up their counts before the last backward pass."""

    _wrapper_classes = paddle.DataParallel
    _wrapping = "paddle.DataParallel(model)"

    def __init__(self, optimizer: Any, is_plain: bool, layers: Sequence[paddle.nn.Layer]) -> None:
        super().__init__(optimizer, is_plain)
        sublayers = (sublayer for layer in layers for sublayer in layer.sublayers(include_self=True))
        self._has_shared_statistics = any(isinstance(sublayer, paddle.nn.SyncBatchNorm) for sublayer in sublayers)
        self._buckets = GradientBuckets([], may_overlap=False)
        self._experts: Parameters = []

    @contextmanager
    def during_backward(self, window: Window) -> Iterator[None]:
        if window.is_complete:
            with paddle.no_grad(), outside_auto_cast():
                self._start(window, updated_by(self.optimizer))
        with self._buckets.watching():
            yield

    def _start(self, window: Window, parameters: Parameters) -> None:
        self._experts = list(filter(fleet.is_expert, parameters))
        shared = [parameter for parameter in parameters if not fleet.is_expert(parameter)]
        buckets = self._buckets
        if not are_same(shared, buckets.parameters) or list(map(gradient_dtype, shared)) != buckets.dtypes:
            self._buckets = GradientBuckets(shared, may_overlap=not (self._has_shared_statistics or self._experts))
        self._totals = _summed(window.sums(like=self._some_parameter))
        self._factor = _share_of(window, self._totals)
        self._buckets.start(self._factor, partial(self._before_sending, window))

    def _before_sending(self, window: Window, parameters: Parameters) -> None:
        self._refuse_sparse(parameters)
        pay_zeros(self.optimizer, parameters)
        window.wide_sums.put_back(parameters)

    def reduce(self, window: Window, parameters: Parameters) -> list[paddle.Tensor]:
        window.wide_sums.put_back(self._experts)
        for _, gradient in Survey.of_parameters(self._experts):  # No other rank adds to these.
            multiply_gradient(gradient, self._factor * dist.get_world_size())
        return [self._totals, *self._buckets.finish()]

    def settle(self, window: Window, parameters: Parameters, numbers: list[float]) -> Totals:
        count, loss_sum, *flags = numbers
        settled = self._buckets.settle(flags)
        self._is_used = settled.has_gradients or bool(self._experts)
        are_gradients_kept = not (settled.has_unused or settled.has_late_parts)
        return Totals(count, loss_sum, are_gradients_kept, is_norm_stale=settled.has_late_parts)

    def squares(self, gradients: Gradients, are_shrunk: bool = False) -> list[paddle.Tensor]:
        if not self._experts:
            return super().squares(gradients, are_shrunk)
        shared = squares_of((gradient for tensor, gradient in gradients if not fleet.is_expert(tensor)), are_shrunk)
        experts = squares_of((gradient for tensor, gradient in gradients if fleet.is_expert(tensor)), are_shrunk)
        return [*shared, _summed([_total(experts, like=self._totals)])]


class Hybrid(_OfRanks):
    """The reducer for fleet's sharding and tensor parallelism.

    Fleet's own step would average and update at once, with no norm in between.
    """

    _wrapper_classes = FLEET_MODELS
    _wrapping = "fleet.distributed_model(model)"

    def __init__(self, optimizer: Any) -> None:
        super().__init__(optimizer, is_plain=False)
        experts = [parameter for parameter in trained_by(optimizer) if fleet.is_expert(parameter)]
        if experts:
            raise ValueError(f"fleet would average {self._names(experts)} despite no_sync; use paddle.DataParallel")
        self.optimizer = paddle.distributed.fleet.distributed_optimizer(optimizer)
        self._sharding = sharding_of(self.optimizer)

    def reduce(self, window: Window, parameters: Parameters) -> list[paddle.Tensor]:
        self._refuse_sparse(parameters)
        window.wide_sums.put_back(parameters)
        gradients = list(map(gradient_of, parameters))
        is_used = ops.uploaded([gradient is not None for gradient in gradients], self._some_parameter, "float32")
        self._totals = _summed([*window.sums(like=self._some_parameter), is_used])
        factor = _share_of(window, self._totals) * dist.get_world_size()  # Fleet divides by that.
        for parameter, gradient in zip(parameters, gradients):
            if gradient is None:  # Whether another rank has one is not yet known on the host.
                zero_gradient(parameter)
            else:
                multiply_gradient(gradient, factor)
        fleet.average_gradients(self.optimizer)
        return [self._totals]

    def settle(self, window: Window, parameters: Parameters, numbers: list[float]) -> Totals:
        count, loss_sum, *is_used = numbers
        self._is_used = any(is_used)
        for parameter, has_gradient in zip(parameters, is_used):
            if not has_gradient and not self._sharding.is_sharded:  # Sharding gives an unused parameter zeros.
                take_gradient(parameter)
        return Totals(count, loss_sum, all(is_used))

    def gradients(self, parameters: Parameters) -> Gradients:
        gradients = []
        for parameter in parameters:
            shard = self._sharding.updated(parameter)
            gradient = gradient_of(shard.tensor) if shard else None
            if gradient is not None:
                gradients.append((parameter, gradient))
        return gradients

    def squares(self, gradients: Gradients, are_shrunk: bool = False) -> list[paddle.Tensor]:
        parts = squares_of((gradient for tensor, gradient in gradients if fleet.is_tensor_parallel(tensor)), are_shrunk)
        copies = squares_of(
            (gradient for tensor, gradient in gradients if not fleet.is_tensor_parallel(tensor)), are_shrunk
        )
        local = _total(parts, like=self._totals) + _total(copies, like=self._totals) / fleet.axis("model").size
        return [_summed([local]) / fleet.axis("data").size]

    def stepping(self) -> AbstractContextManager[None]:
        return replaced(self.optimizer, fleet.WITHOUT_AVERAGING)


def _summed(tensors: Sequence[paddle.Tensor]) -> paddle.Tensor:
    """Return the elements of all tensors in one vector, added up over the ranks."""
    vector = ops.joined(tensors, widest_dtype(tensors[0].place))
    dist.all_reduce(vector)
    return vector


def _total(tensors: Sequence[paddle.Tensor], like: paddle.Tensor) -> paddle.Tensor:
    return ops.joined([ops.filled(like, 0, shape=[1]), *tensors], widest_dtype(like.place)).sum()


def _share_of(window: Window, totals: paddle.Tensor) -> paddle.Tensor:
    """Return the factor from this rank's gradients to its share of their mean. `totals` start with the count."""
    unit = ops.filled(totals, window.unit, shape=[])
    return unit / ops.rows_of(totals, 0, 1).squeeze(0) if window.losses else unit
