"""`load_config`. What an override may change depends on the file's suite."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

from ..config import values
from ..config.errors import Place
from ..config.loading import read_config
from ..config.placed import allow_dumping
from .overrides import overridden, parse_override


def load_config(path: str | os.PathLike[str], overrides: Iterable[str] = ()) -> dict[Any, Any]:
    """Read a YAML or JSON file as a `dict`. It remembers its lines, so that later errors can name them.

    The includes of PaddleDetection (`_BASE_`) and PaddleSeg (`_base_`) are followed. No code in the file runs.

    Args:
        path: The file.
        overrides: Texts of the form `KEY=VALUE`, as after `-o` in the command. A number for a schedule sets its peak.

    Raises:
        ConfigError: The file is not valid YAML or JSON, or it is too large, or an override would have no effect.

    Example:
        >>> import pathlib, tempfile, paddle_lr
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = pathlib.Path(folder, "config.yaml").write_text("OPTIMIZER: {learning_rate: 1e-3}")
        ...     paddle_lr.load_config(f"{folder}/config.yaml", ["max_steps=100"])
        {'OPTIMIZER': {'learning_rate': 0.001}, 'max_steps': 100}
    """
    if isinstance(overrides, (str, dict)):
        raise TypeError(f'overrides must be a list of texts, such as ["epochs=3"]; got a {type(overrides).__name__}')
    texts = values.list_of(values.text)(overrides, Place(("overrides",)))
    allow_dumping()
    return overridden(read_config(path), list(map(parse_override, texts)))
