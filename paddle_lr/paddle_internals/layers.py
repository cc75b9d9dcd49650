"""Putting a layer back as it was."""

from __future__ import annotations

from collections.abc import Callable

import paddle

from .ops import overwrite


def keeper(model: paddle.nn.Layer) -> Callable[[], None]:
    """The function that restores the weights, buffers, dense gradients and modes of `model` as they are now."""
    layers = [
        (layer, layer.training, layer._buffers.copy(), set(layer._non_persistable_buffer_names_set))
        for layer in model.sublayers(include_self=True)
    ]
    # On the host, since a second copy of the model may not fit on the device. An RNN has a buffer without memory.
    arrays = {tensor: tensor.numpy() for tensor in (*model.parameters(), *model.buffers()) if tensor._is_initialized()}
    gradients = {p: p.grad.clone() if p.grad is not None and p.grad.is_dense() else None for p in model.parameters()}

    def restore() -> None:
        for layer, is_training, buffers, passing in layers:
            layer.training, layer._non_persistable_buffer_names_set = is_training, passing
            layer._buffers.clear()
            layer._buffers.update(buffers)
        for tensor, array in arrays.items():
            if tuple(tensor.shape) == array.shape:
                tensor.set_value(array)
            else:
                overwrite(tensor, paddle.to_tensor(array, place=tensor.place))
        for parameter, gradient in gradients.items():
            parameter.clear_gradient(False)
            if gradient is not None:
                parameter.grad = gradient
                parameter._unset_fake_empty()  # Or the next backward pass would replace it, and not add to it.

    return restore
