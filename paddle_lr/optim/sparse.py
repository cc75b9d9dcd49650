"""Sparse gradients, on which most of Paddle's ops abort the process."""

from __future__ import annotations

from typing import Any

import paddle

from ..paddle_internals.optimizers import Gradients
from .settings.table import Table


def sparse_parameters(pairs: Gradients) -> list[paddle.Tensor]:
    return [parameter for parameter, gradient in pairs if gradient is not None and gradient.is_selected_rows()]


def check_clip(clip: Any, pairs: Gradients, table: Table) -> None:
    if isinstance(clip, paddle.nn.ClipGradByValue):
        found = sparse_parameters(pairs)
        if found:
            raise refusal(table.name_of(found[0]), "ClipGradByValue cannot clip", "clip by norm")


def refusal(name: str, problem: str, remedy: str) -> ValueError:
    return ValueError(
        f"the parameter {name} has a sparse gradient, which {problem}; {remedy}, or give its embedding sparse=False"
    )
