"""The reducer of `DataParallel`, which a forward pass arms and only a whole backward pass disarms."""

from __future__ import annotations

from contextlib import ExitStack

import paddle

from .gradients import gradient_of, outside_auto_cast, set_gradient
from .layers import is_sparse_embedding


def disarm(wrapper: paddle.DataParallel) -> None:
    """Keep an earlier forward pass from making the next backward pass average, even under `no_sync`.

    Nothing tells whether the reducer is armed, so all ranks arm it and give it a backward pass. That clears gradients.
    """
    if not hasattr(wrapper, "_reducer") or any(map(is_sparse_embedding, wrapper.sublayers())):
        return
    parameters = [parameter for parameter in wrapper.parameters() if paddle.is_floating_point(parameter)]
    trainable = [parameter for parameter in parameters if not parameter.stop_gradient]
    if len(trainable) == sum(map(len, wrapper.group_indices)):  # A frozen base model then needs no gradients.
        parameters = trainable
    without_gradient = [parameter for parameter in parameters if gradient_of(parameter) is None]
    with ExitStack() as stack:
        stack.enter_context(paddle.set_grad_enabled(True))
        stack.enter_context(outside_auto_cast())
        for parameter in parameters:
            if parameter.stop_gradient:  # The reducer waits for all that could train when the model was wrapped.
                parameter.stop_gradient = False
                stack.callback(setattr, parameter, "stop_gradient", True)
        outputs = [parameter.reshape([-1]) for parameter in parameters]
        wrapper._reducer.prepare_for_backward(outputs)
        paddle.autograd.backward(outputs)
        for parameter in without_gradient:
            set_gradient(parameter, None)
