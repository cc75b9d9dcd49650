import copy
import json
import pickle

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from paddle_lr import ConfigError, load_config

CLEAN = "# 学习率\nOPTIMIZER:\n  name: SGD  # 优化器\n  learning_rate:\n    values: [2e-5, 1E-6]\n"
PARSED = {"OPTIMIZER": {"name": "SGD", "learning_rate": {"values": [2e-5, 1e-6]}}}


def refusal(path):
    with pytest.raises(ConfigError) as caught:
        load_config(path)
    assert caught.value.file == str(path)
    return caught.value


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("\n", "  \n\n").encode(),
        f"---\n{CLEAN}---\n".encode(),
        json.dumps(PARSED, indent="\t").encode(),
        json.dumps(PARSED, separators=(",", ":")).encode("utf-8-sig"),
    ],
)
def test_every_way_to_save_gives_the_same_mapping(write, content):
    assert load_config(write(content)) == PARSED


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *[("2e-5", 2e-5), ("1e3", 1000.0), ("-.5E+1", -5.0), ("1.", 1.0), ("1_000", 1000), ("010", 10), ("08", 8)],
        *[("0x10", 16), ("!!float 1", 1.0), ("!!str 1", "1"), ("'2e-5'", "2e-5"), ("1:30", "1:30"), ("e5", "e5")],
        *[("TRUE", True), ("no", False), ("~", None), ("", None), ("2024-13-45", "2024-13-45"), ("=", "=")],
    ],
)
def test_scalars(write, text, value):
    loaded = load_config(write(f"OPTIMIZER: {text}"))["OPTIMIZER"]
    assert (loaded, type(loaded)) == (value, type(value))


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
)


@given(json_values)
def test_json_reads_back(tmp_path_factory, value):
    path = tmp_path_factory.mktemp("json") / "config.json"
    config = {"OPTIMIZER": value, "prompt": "😀 \\ud83d\\ude00"}
    path.write_text("\t" + json.dumps(config))
    assert load_config(path) == config


def test_written_keys_outrank_merged_ones_and_earlier_merges_later_ones(write):
    config = load_config(write("a: &a {x: 1, y: 1}\nb: &b {y: 2, z: 2}\nOPTIMIZER: {x: 0, <<: [*a, *b]}"))
    assert config["OPTIMIZER"] == {"x": 0, "y": 1, "z": 2}


def test_other_sections_are_left_alone(write, tmp_path):
    config = load_config(
        write(f"""
        MODEL: {{depth: 18, depth: 50, ? [1, 2] : pair, <<: 3}}
        TRAIN: &again 1
        TRAIN: &again !Schedule {{steps: 5}}
        HOOK: !!python/object/apply:os.mkdir ['{tmp_path}/ran']
        RUN: [0755, 12e3456, 2e-5]
        OPTIMIZER: {{name: SGD}}
        """)
    )
    assert config["RUN"] == [0o755, "12e3456", 2e-5]
    assert config["MODEL"] == {"depth": 50, (1, 2): "pair", "<<": 3}
    assert config["TRAIN"] == {"name": "Schedule", "steps": 5}
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "line", "key_path", "problem"),
    [
        ("", 1, "", "empty"),
        ("# only a comment\n---\n", 1, "", "empty"),
        ("- a\n- b", 1, "", "key: value"),
        ("a: 1\n---\nb: 2", 3, "", "second YAML document"),
        ("a: 1\nb: [1, 2\nc: 3", 3, "", "broken YAML"),
        ("OPTIMIZER:\n\tname: SGD", 2, "", "spaces, not tabs"),
        ("a: 1\nb：2\nc: 3", 3, "", "full-width colon"),
        ("a: 1\n# 学习率".encode("gbk"), 2, "", "UTF-8"),
        ("OPTIMIZER:\n  a: 1\n  a: 2", 3, "OPTIMIZER.a", "duplicate key; it is also on line 2"),
        ("OPTIMIZER: 1\nOPTIMIZER: 2", 2, "OPTIMIZER", "duplicate"),
        ("x: &x\n  a: 1\n  a: 2\nOPTIMIZER:\n  <<: *x", 3, "OPTIMIZER.a", "duplicate"),
        ("MODEL: &m\n  layers: [1, *m]", 2, "MODEL.layers[1]", "contains itself"),
        ("a: *b", 1, "a", "no anchor"),
        ("OPTIMIZER:\n  name: !!python/name:os.getcwd", 2, "OPTIMIZER.name", "tag"),
    ],
)
def test_mistakes_are_located(write, content, line, key_path, problem):
    error = refusal(write(content))
    assert (error.line, error.key_path) == (line, key_path)
    assert problem in error.problem


def nested(levels):
    return "a: " + "[" * (levels - 1) + "]" * (levels - 1)


def with_nodes(count):
    return "a: [" + "1," * (count - 3) + "]"


def with_bytes(count):
    return "a: 1\n#".ljust(count, "x")


@pytest.mark.parametrize(
    ("make", "limit", "problem"),
    [(nested, 32, "32 levels"), (with_nodes, 100_000, "100,000 nodes"), (with_bytes, 2**20, "1 MiB")],
)
def test_limits_are_exact(write, make, limit, problem):
    assert "a" in load_config(write(make(limit)))
    assert problem in refusal(write(make(limit + 1))).problem


def test_limits_count_through_aliases(write):
    wide = "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(20))
    deep = "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(40))
    assert "nodes" in refusal(write(wide)).problem
    assert "levels" in refusal(write(deep)).problem
    assert "levels" in refusal(write(nested(400_000))).problem


def test_a_config_can_be_copied_and_dumped(write):
    config = load_config(write(CLEAN))
    for duplicate in (config.copy(), copy.deepcopy(config), pickle.loads(pickle.dumps(config))):
        assert duplicate == PARSED
        assert duplicate["OPTIMIZER"].place.line == 2
    assert yaml.safe_load(yaml.safe_dump(config)) == yaml.safe_load(yaml.dump(config)) == PARSED


def test_an_error_survives_pickling(write):
    error = refusal(write("OPTIMIZER:\n  a: 1\n  a: 2"))
    duplicate = pickle.loads(pickle.dumps(error))
    assert (str(duplicate), duplicate.line) == (str(error), 3)
