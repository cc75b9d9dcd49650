import copy
import json
from collections.abc import Mapping

import paddle
import pytest
import yaml

import paddle_lr
from paddle_lr.builders.json_schema import json_schema
from paddle_lr.config.groups import GROUP_KEYS
from paddle_lr.config.section import SECTION_KEYS

from ..custom_lr.catalogue import ARGUMENTS, config_of
from ..manual.pages import PAGES, blocks_of
from ..parallel.features import SECTIONS
from ..support import ROOT

Validator = pytest.importorskip("jsonschema").Draft7Validator
TEXTS = [block.code for page in PAGES for block in blocks_of(page, "yaml") if "OPTIMIZER" in block.code]
TEXTS += [file.read_text(encoding="utf-8") for file in sorted(ROOT.glob("examples/**/*.yaml"))]
CONFIGS = [
    *map(yaml.safe_load, dict.fromkeys(TEXTS)),
    *({"OPTIMIZER": {"learning_rate": config_of(name)}} for name in ARGUMENTS),
    *({"OPTIMIZER": section} for section in SECTIONS.values() if "main_grad" not in section),
]


@pytest.fixture(scope="module")
def is_valid():
    return Validator(json_schema()).is_valid


def mappings_in(value):
    """Those whose keys are ours, and not the names of groups."""
    if isinstance(value, Mapping):
        yield value
        for key, child in value.items():
            yield from mappings_in(list(child.values()) if key == "groups" else child)
    elif isinstance(value, list):
        for child in value:
            yield from mappings_in(child)


def test_the_command_prints_a_valid_schema(command):
    result = command("schema")
    assert result.code == 0
    Validator.check_schema(json.loads(result.out))
    assert "The steps between two changes." in result.out  # From a docstring, for the editor to show.


@pytest.mark.parametrize("config", CONFIGS)
def test_a_section_is_accepted_but_not_with_any_key_misspelt(is_valid, config):
    config = copy.deepcopy(config)
    assert is_valid(config)
    for mapping in list(mappings_in(config["OPTIMIZER"])):
        for key in list(mapping):
            mapping[f"{key}x"] = mapping.pop(key)
            assert not is_valid(config), key
            mapping[key] = mapping.pop(f"{key}x")


@pytest.mark.parametrize(
    ("section", "is_right"),
    [
        (
            {"name": "adamw", "learning_rate": {"name": "WARMUPCOSINE", "learning_rate": "1e-3", "warmup": "1 Epoch"}},
            True,
        ),
        ({"name": "AdamW", "grad_clip": None, "ema": True, "weight_decay": {"name": "l2", "value": 0.1}}, True),
        ({"name": "AdamWW"}, False),
        ({"name": "SGD", "fused": True, "compact": True}, True),
        ({"name": "RMSProp", "fused": True}, False),
        ({"name": "SGD", "groups": {"all": {"params": "*", "beta2": 0.9}}}, False),
        ({"name": "Muon", "groups": {"all": {"params": "*", "orthogonalize": "nope"}}}, False),
        ({"learning_rate": {"name": "WarmupCosine", "learning_rate": 1, "warmup": "2 epcohs"}}, False),
        ({"learning_rate": "fast"}, False),
        ({"learning_rate": {"name": "WarmupCosine"}}, False),
    ],
)
def test_names_and_values(is_valid, section, is_right):
    assert is_valid({"OPTIMIZER": section}) == is_right


def test_every_key_of_the_parser_is_there():
    for case in json_schema()["properties"]["OPTIMIZER"]["allOf"]:
        keys = case["then"]["properties"]
        group = keys["groups"]["allOf"][0]["else"]["additionalProperties"]["properties"]
        assert keys.keys() >= set(SECTION_KEYS) and group.keys() >= set(GROUP_KEYS)


@pytest.mark.usefixtures("clean_registries")
def test_a_registered_class_is_there(is_valid):
    @paddle_lr.register_lr_scheduler
    class Own(paddle.optimizer.lr.LRScheduler):
        def __init__(self, learning_rate, period=5):
            super().__init__(learning_rate)

    right, wrong = (
        {"OPTIMIZER": {"learning_rate": {"name": "Own", "learning_rate": 1, key: "2 epochs"}}}
        for key in ("period", "p")
    )
    now = Validator(json_schema()).is_valid
    assert (is_valid(right), now(right), now(wrong)) == (False, True, False)
