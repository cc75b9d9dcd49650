"""PaddleX writes a config for one of the suites, and starts that suite's script in a child process."""

from __future__ import annotations

import functools
import json
import os
import warnings
from collections.abc import Mapping, Sequence, Set
from pathlib import Path
from typing import Any

from ...config.errors import ConfigError, shown
from ...config.placed import SECTION
from ...config.section import ACCUMULATE, accumulate_in
from ...config.values import setting
from ...suites.overlay import is_overlay
from ...suites.overrides import Override, overridden
from .guard import EndOfScript, Takeovers
from .patching import replace_everywhere

# The child gets the cards, the batch size and the learning rate of PaddleX's shipped file in this variable.
RECIPE_VARIABLE = "PADDLE_LR_RECIPE"
# Paddle's launcher takes a file, and no module.
_OUR_COMMAND = Path(__file__).parents[2] / "__main__.py"
_OUR_ERROR = "paddle-lr: error: "
_UNSERVED = {"PaddleTS_api": "PaddleTS (time series)", "Paddle3D_api": "Paddle3D"}


def read_section(takeovers: Takeovers, configs: Any) -> None:
    get_config = configs.get_config

    @functools.wraps(get_config)
    def get_config_and_section(fname: str, *args: Any, **kwargs: Any) -> Any:
        config = get_config(fname, *args, **kwargs)
        mode = setting(config, "Global.mode")
        if takeovers.command and mode != "train":
            raise ConfigError(
                f"is {shown(mode)}, so PaddleX would not train; add `-o Global.mode=train` after the script",
                "Global.mode",
                fname,
            )
        if takeovers.scratch:  # PaddleX would overwrite the config and the log of an earlier run.
            config["Global"]["output"] = takeovers.scratch
        takeovers.overrides = [*_as_overrides(config, fname), *takeovers.overrides]
        if Path(fname).resolve().parts[-5:-2] == ("paddlex", "configs", "modules"):
            os.environ[RECIPE_VARIABLE] = _recipe(configs.parse_config(fname))
        return config

    replace_everywhere(configs, "get_config", get_config_and_section)


def _as_overrides(config: Mapping[str, Any], file: str) -> list[Override]:
    section = config.get(SECTION)
    if section is None:
        return []
    if setting(section, "learning_rate") is not None and setting(config, "Train.learning_rate") is not None:
        problem = f"has no effect, as the {SECTION} section has its own learning_rate"
        warnings.warn(ConfigError(problem, "Train.learning_rate", file).as_warning(), stacklevel=1)
    if is_overlay(section):  # Key by key, as PaddleVideo's config has a section of its own.
        return [(f"{SECTION}.{key}", json.dumps(value)) for key, value in section.items()]
    return [(SECTION, json.dumps(section))]


def _recipe(config: Mapping[str, Any]) -> str:
    cards = str(setting(config, "Global.device")).count(",") + 1
    recipe = [cards, setting(config, "Train.batch_size"), setting(config, "Train.learning_rate")]
    return json.dumps(recipe) if all(recipe) else ""


def pass_on(takeovers: Takeovers, runners: Any) -> None:
    run_cmd = runners.BaseRunner.run_cmd

    @functools.wraps(run_cmd)
    def run_with_our_command(runner: Any, cmd: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        position = _position_of_training_script(cmd)
        if position is None:
            return run_cmd(runner, cmd, *args, **kwargs)
        packages = {package for cls in type(runner).__mro__ for package in cls.__module__.split(".")}
        _refuse_unserved(packages)
        if "PaddleClas_api" in packages:
            cmd = [*cmd, *_update_freq_option(takeovers.overrides)]
        ours = [str(_OUR_COMMAND), *(takeovers.command or ["run"])]
        for path, text in takeovers.overrides:
            ours += ["-o", f"~{path}" if text is None else f"{path}={text}"]
        takeovers.has_child = True
        try:
            result = run_cmd(runner, [*cmd[:position], *ours, *cmd[position:]], *args, **kwargs)
        except runners.CalledProcessError as error:
            if _OUR_ERROR in str(error.stderr):  # PaddleX's traceback would bury it.
                raise SystemExit(error.returncode) from None
            raise
        if takeovers.scratch:
            raise EndOfScript
        return result

    runners.BaseRunner.run_cmd = run_with_our_command


def _position_of_training_script(cmd: Sequence[Any]) -> int | None:
    words = list(map(str, cmd))
    script = "main.py" if "--validate" in words else "tools/train.py"  # The first is PaddleVideo's.
    return words.index(script) if script in words else None


def _update_freq_option(overrides: Sequence[Override]) -> list[str]:
    """PaddleClas accumulates by itself, but PaddleX does not let the user set its key."""
    relevant = [(path, text) for path, text in overrides if text and path in (SECTION, f"{SECTION}.{ACCUMULATE}")]
    size = accumulate_in(overridden({SECTION: {}}, relevant))
    return ["-o", f"Global.update_freq={size}"] if size else []


def _refuse_unserved(packages: Set[str]) -> None:
    suite = next((suite for package, suite in _UNSERVED.items() if package in packages), None)
    if suite:
        raise ConfigError(
            f"PaddleX trains this model with {suite}, whose optimizer paddle_lr cannot build; "
            "start it with plain `python`"
        )
