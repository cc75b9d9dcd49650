"""The config of a running script, with the options of `paddle-lr run`."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ...config.errors import ConfigError, shown
from ...suites.dialects import SECTIONS
from ...suites.overrides import Override, overridden
from ...suites.source import as_written


def with_overrides(config: Mapping[str, Any], overrides: Sequence[Override]) -> dict[str, Any]:
    """Return a copy of the config with these changes. The script keeps its own."""
    return overridden({key: _plain(value) if key in SECTIONS else value for key, value in config.items()}, overrides)


def refuse_scripts_keys(overrides: Sequence[Override]) -> None:
    for path, _ in overrides:
        if path.partition(".")[0] not in SECTIONS:
            raise ConfigError(
                f"-o {shown(path)} is not a key of the optimizer, so the script must get it: write it after the "
                f"script. Before the script, -o takes the keys under {', '.join(SECTIONS)}"
            )


def config_file() -> str | None:
    """Return the first YAML file among the script's arguments."""
    names = (word.rpartition("=")[2] for word in sys.argv[1:] if word.lower().endswith((".yml", ".yaml")))
    return next((name for name in names if Path(name).is_file()), None)


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(as_written(item)) for item in value]
    return value
