"""A program that was written against a release keeps working. `interface.json` has what the releases offered."""

import inspect
import json
import re
from pathlib import Path

import pytest

import paddle_lr
from paddle_lr.cli.main import main

RELEASED = json.loads(Path(__file__).with_name("interface.json").read_text())


def arguments_of(value):
    """The positional ones and the others, as `name=default`."""
    try:
        parameters = list(inspect.signature(value).parameters.values())
    except (TypeError, ValueError):
        return [], []
    texts = [
        parameter.name if parameter.default is parameter.empty else f"{parameter.name}={parameter.default!r}"
        for parameter in parameters
    ]
    count = sum(parameter.kind is parameter.POSITIONAL_OR_KEYWORD for parameter in parameters)
    return texts[:count], texts[count:]


def is_kept(old, new):
    return new == old or new.startswith(f"{old}=")


@pytest.mark.parametrize("name", RELEASED["names"])
def test_names_keep_their_arguments(name):
    module, _, attribute = name.rpartition(".")
    module = paddle_lr.custom_lr if module else paddle_lr
    assert attribute in module.__all__
    (old_positional, old_keywords), (positional, keywords) = (
        RELEASED["names"][name],
        arguments_of(getattr(module, attribute)),
    )
    assert len(positional) >= len(old_positional) and all(map(is_kept, old_positional, positional))
    assert all(any(is_kept(old, new) for new in (*positional, *keywords)) for old in old_keywords)
    assert all("=" in new or new in (*old_positional, *old_keywords) for new in (*positional, *keywords))


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_commands_keep_their_options(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert set(RELEASED["commands"][command]) <= set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", capsys.readouterr().out))


def test_the_version():
    assert re.fullmatch(r"\d+\.\d+\.\d+", paddle_lr.__version__)
