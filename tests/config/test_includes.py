import pytest

from paddle_lr import ConfigError, load_config, schedule_from_config

from ..suites.samples import WHOLE_FILES


@pytest.mark.parametrize(("key", "winner"), [("_BASE_", "b"), ("_base_", "a")])
def test_mappings_merge_and_lists_are_replaced(write, key, winner):
    for name in "ab":
        write(f"part: {{both: {name}, {name}: 1, own: 0, items: [1, 2]}}", f"{name}.yml")
    config = load_config(write(f"{key}: [a.yml, b.yml]\npart: {{own: 1, items: [3]}}"))
    assert config == {"part": {"both": winner, "a": 1, "b": 1, "own": 1, "items": [3]}}


def test_paths_are_relative_to_the_including_file(write, tmp_path):
    (tmp_path / "inner").mkdir()
    write("_base_: ../leaf.yml", "inner/middle.yml")
    write("leaf: 1", "leaf.yml")
    assert load_config(write("_base_: [inner/middle.yml, leaf.yml]")) == {"leaf": 1}


def test_inherited_stops_a_merge(write):
    write("a: {x: 1}\nb: {x: 1}", "base.yml")
    text = "_base_: base.yml\na: {_inherited_: False, y: 2}\nb: {_inherited_: True}\nc: {_inherited_: False}"
    assert load_config(write(text)) == {"a": {"y": 2}, "b": {"x": 1}, "c": {}}


def test_a_tagged_mapping_is_named_and_replaced_whole(write):
    write("data: !Old {x: 1}", "base.yml")
    assert load_config(write("_BASE_: [base.yml]\ndata: !New {y: 2}")) == {"data": {"name": "New", "y": 2}}


def test_an_error_names_the_file_and_the_line_of_its_key(write):
    write(WHOLE_FILES["PaddleSeg"].replace("end_lr: 0", "end_lr: -1"), "base.yml")
    for text, expected in [("{power: 2}", r"base\.yml:8: lr_scheduler\.end_lr"), ("{end_lr: x}", r"config\.yaml:2: ")]:
        with pytest.raises(ConfigError, match=expected):
            schedule_from_config(write(f"_base_: base.yml\nlr_scheduler: {text}"), 1)


def test_a_chain_may_have_16_files(write):
    paths = [write(f"_base_: {index + 1}.yml" if index < 16 else "a: 1", f"{index}.yml") for index in range(17)]
    assert load_config(paths[1]) == {"a": 1}
    with pytest.raises(ConfigError, match="longer than 16 files"):
        load_config(paths[0])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("_BASE_: [back.yml]", r"back\.yml:1: .*cycle: .*config\.yaml -> .*back\.yml -> .*config\.yaml"),
        ("_BASE_: [gone.yml]", r"config\.yaml:1: _BASE_\[0\]: there is no file 'gone\.yml'"),
        ("_BASE_: [3]", "expected the path of a file"),
        ("_BASE_: []\n_base_: []", "keep one of them"),
        (f"_BASE_: {['small.yml'] * 100}", "more than 100 files"),
        (f"_BASE_: {['large.yml'] * 6}", "more than 100,000 nodes"),
    ],
)
def test_refusals(write, text, message):
    write("_BASE_: [config.yaml]", "back.yml")
    write("a: 1", "small.yml")
    write(f"a: {[0] * 20_000}", "large.yml")
    with pytest.raises(ConfigError, match=message):
        load_config(write(text))
