"""Every use of Paddle's private API, each with its reason."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import paddle

# Our loader wraps the collate function, and `paddle.io` does not export its default one.
from paddle.io.dataloader.collate import default_collate_fn as default_collate_fn


def override_regularizers(
    optimizer: paddle.optimizer.Optimizer, parameters: Sequence[paddle.Tensor], regularizer: Any
) -> None:
    """Give `parameters` this regularizer during this optimizer's updates, and only then.

    Paddle's public ways both go wrong: parameter groups are clipped one by one, and a regularizer left on a parameter
    reaches every other optimizer of the model. `_apply_optimize` is where `step`, `minimize` and fleet all arrive.
    """
    optimizer._apply_optimize = partial(_apply_with_regularizer, optimizer, parameters, regularizer)


def _apply_with_regularizer(
    optimizer: Any, parameters: Sequence[paddle.Tensor], regularizer: Any, /, *args: Any, **kwargs: Any
) -> Any:
    originals = [parameter.regularizer for parameter in parameters]
    for parameter in parameters:
        parameter.regularizer = regularizer
    try:
        return type(optimizer)._apply_optimize(optimizer, *args, **kwargs)
    finally:
        for parameter, original in zip(parameters, originals):
            parameter.regularizer = original


def keep_master_weights(optimizer: paddle.optimizer.Optimizer) -> bool:
    """Turn master weights on, and say whether the optimizer has them.

    RMSProp and others have no argument for it. `paddle.amp.decorate` sets this attribute, but also casts the model.
    """
    if hasattr(optimizer, "_multi_precision"):
        optimizer._multi_precision = True
    return hasattr(optimizer, "_multi_precision")
