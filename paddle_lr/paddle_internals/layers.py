"""What layers keep to themselves."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import paddle
from paddle.nn.initializer.lazy_init import lazy_init_helper
from paddle.nn.layer.norm import _BatchNormBase

from .dtypes import as_array
from .gradients import gradient_of, set_gradient
from .ops import overwrite


def can_compute() -> bool:
    """Return False in a static graph, and under `LazyGuard`, where new tensors have no values."""
    return paddle.in_dynamic_mode() and not lazy_init_helper().state


def direct_parameters(layer: paddle.nn.Layer) -> Iterable[paddle.Tensor]:
    """Return the layer's own parameters. PaddleNLP's templates override `parameters()`, and leave some out."""
    return (parameter for parameter in layer._parameters.values() if parameter is not None)


def empty_parameter(shape: list[int], dtype: str, attributes: Mapping[str, Any]) -> paddle.Tensor:
    """Return a parameter without memory."""
    parameter = paddle.base.framework.EagerParamBase(shape, dtype)
    for name, value in attributes.items():
        setattr(parameter, name, value)
    return parameter


def has_memory(tensor: paddle.Tensor) -> bool:
    return tensor._is_initialized()


def is_sparse_embedding(layer: paddle.nn.Layer) -> bool:
    return isinstance(layer, paddle.nn.Embedding) and bool(layer._sparse)


def is_grouped(convolution: paddle.nn.Layer) -> bool:
    return getattr(convolution, "_groups", 1) > 1


def mark_as_grouped(layer: paddle.nn.Layer) -> None:
    """Make `is_grouped` true for a layer that stands in for a grouped convolution."""
    layer._groups = 2


def running_mean_of(layer: paddle.nn.Layer) -> paddle.Tensor | None:
    """Return the running mean of a BatchNorm, or else None. Paddle's BatchNorm classes have no public base."""
    return layer._mean if isinstance(layer, (_BatchNormBase, paddle.nn.BatchNorm)) else None


def running_statistics_of(layer: paddle.nn.Layer) -> list[paddle.Tensor]:
    """Return the parameters without a gradient that the forward pass changes."""
    if isinstance(layer, paddle.nn.SpectralNorm):
        return [layer.weight_u, layer.weight_v]
    return [] if running_mean_of(layer) is None else [layer._mean, layer._variance]


def snapshot_modes(model: paddle.nn.Layer) -> Callable[[], None]:
    """Return a function that restores the current mode of each sublayer and of the process. `eval()` switches both."""
    tracer = paddle.base.framework._dygraph_tracer()
    was_training = tracer._train_mode
    modes = [(layer, layer.training) for layer in model.sublayers(include_self=True)]

    def restore() -> None:
        unmerge_adapters(layer for layer, is_training in modes if is_training)
        tracer._train_mode = was_training
        for layer, is_training in modes:
            layer.training = is_training

    return restore


@contextmanager
def evaluation_mode(model: paddle.nn.Layer) -> Iterator[None]:
    restore = snapshot_modes(model)
    try:
        model.eval()
        yield
    finally:
        restore()


def unmerge_adapters(layers: Iterable[paddle.nn.Layer]) -> None:
    """In `eval()`, PaddleNLP's LoRA layers add their adapter to their weight. Only `train()` takes it out again."""
    for layer in layers:
        if vars(layer).get("merged") is True and vars(layer).get("merge_weights"):
            modes = [(sublayer, sublayer.training) for sublayer in layer.sublayers(include_self=True)]
            layer.train()
            for sublayer, is_training in modes:
                sublayer.training = is_training


def holds_statistics(norm: paddle.nn.Layer) -> bool:
    is_obeyed = not isinstance(norm, paddle.nn.SyncBatchNorm)
    return norm._momentum == 1 or (is_obeyed and bool(norm._use_global_stats))


def hold_statistics(norm: paddle.nn.Layer) -> None:
    """Make a BatchNorm use its stored statistics and keep them. Unlike `eval()`, this outlasts `train()`."""
    vars(norm).setdefault("_before_holding", (norm._use_global_stats, norm._momentum))
    # A later `convert_sync_batchnorm` carries the momentum over, and drops the flag.
    norm._use_global_stats = True
    norm._momentum = 1.0
    if isinstance(norm, paddle.nn.SyncBatchNorm):  # It ignores the flag, and has nothing left to synchronize.
        norm.forward = partial(_normalized_by_stored_statistics, norm)


def release_statistics(norm: paddle.nn.Layer) -> None:
    """Undo `hold_statistics`, if it was called."""
    before = vars(norm).pop("_before_holding", None)
    if before is not None:
        norm._use_global_stats, norm._momentum = before
        if isinstance(norm, paddle.nn.SyncBatchNorm):
            vars(norm).pop("forward", None)


def take_over_hold(norm: paddle.nn.Layer, replaced: paddle.nn.Layer) -> None:
    """Let a BatchNorm that has replaced a held one be released as that would have been."""
    if "_before_holding" in vars(replaced):
        vars(norm).setdefault("_before_holding", vars(replaced)["_before_holding"])


def forget_traced_programs(layers: Iterable[paddle.nn.Layer]) -> None:
    """Make `to_static` trace again. Its programs hold the attributes that the layers had."""
    for layer in layers:
        programs = getattr(layer.forward, "_program_cache", None)
        if programs is not None:
            programs.clear()


def _normalized_by_stored_statistics(norm: paddle.nn.Layer, x: paddle.Tensor) -> paddle.Tensor:
    options = {"epsilon": norm._epsilon, "data_format": norm._data_format, "use_global_stats": True}
    return paddle.nn.functional.batch_norm(
        x, norm._mean, norm._variance, norm.weight, norm.bias, norm.training, **options
    )


def snapshot(model: paddle.nn.Layer) -> Callable[[], None]:
    """Return a function that restores the weights, buffers, dense gradients and modes of `model` as they are now."""
    layers = [
        (layer, layer.training, layer._buffers.copy(), set(layer._non_persistable_buffer_names_set))
        for layer in model.sublayers(include_self=True)
    ]
    # On the host, since a second copy of the model may not fit on the device. An RNN has a buffer without memory.
    tensors = (*model.parameters(), *model.buffers())
    arrays = {tensor: as_array(tensor) for tensor in tensors if tensor._is_initialized()}
    gradients = {}
    for parameter in model.parameters():
        gradient = gradient_of(parameter)
        gradients[parameter] = gradient.clone() if gradient is not None and gradient.is_dense() else None

    def restore() -> None:
        for layer, is_training, buffers, non_persistable in layers:
            layer.training = is_training
            layer._non_persistable_buffer_names_set = non_persistable
            layer._buffers.clear()
            layer._buffers.update(buffers)
        for tensor, array in arrays.items():
            if tuple(tensor.shape) == array.shape:
                tensor.set_value(array)
            else:
                overwrite(tensor, paddle.to_tensor(array, place=tensor.place))
        for parameter, gradient in gradients.items():
            set_gradient(parameter, gradient)

    return restore
