import pytest
from paddle import nn

from paddle_lr import ConfigError, ConfigWarning, build_optimizer, load_config, schedule_from_config

SECTION = "OPTIMIZER:\n  name: Momentum\n  learning_rate: 0.1\n"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("weight_decay: 0.5", "indent it"),
        ("momentum: 0.5", "indent it"),
        ("fused: true", "indent it"),
        ("compact: true", "indent it"),
        ("groups: {a: {params: '*'}}", "indent it"),
        ("\xa0\xa0weight_decay: 0.5", "a no-break space"),
        ("\u3000warmup: 5", "a full-width space"),
        ("\u3000 name: SGD", "a full-width space"),
    ],
)
def test_a_key_that_slipped_out_warns_with_its_line(write, line, message):
    with pytest.warns(ConfigWarning, match=message) as caught:
        schedule_from_config(write(f"{SECTION}{line}\n"))
    with pytest.warns(ConfigWarning, match=message) as again:
        build_optimizer(load_config(write(f"{SECTION}{line}\n"))["OPTIMIZER"], 0.1, nn.Linear(1, 1))
    assert [warning.message.line for warning in (*caught, *again)] == [4, 4]


def test_a_key_of_the_schedule_warns_only_directly_below_the_section(write):
    section = "OPTIMIZER:\n  name: SGD\n  learning_rate:\n    name: WarmupCosine\n    learning_rate: 1\n"
    with pytest.warns(ConfigWarning, match="yaml:6: warmup: stands beside"):
        schedule_from_config(write(f"{section}warmup: 5\nmax_steps: 9\n"))
    assert schedule_from_config(write(f"warmup: 5\n{section}max_steps: 9\n"))() == 1


def test_keys_with_other_uses_are_left_alone(write):
    others = "name: first try\ngroups: 32\nlearning_rate: 0.5\nbeta2: 0.9\nparameters: 7\nseed: 1\n"
    assert schedule_from_config(write(others + SECTION))() == 0.1


@pytest.mark.parametrize(
    "text", ["OPTIMIZER:\n\u3000name: SGD\n\u3000learning_rate: 1\n", "OPTIMIZER:\n  name: SGD\nlearning_rate: 1\n"]
)
def test_the_warning_explains_the_error_that_follows(write, text):
    with pytest.warns(ConfigWarning, match="stands beside OPTIMIZER"), pytest.raises(ConfigError):
        schedule_from_config(write(text))


@pytest.mark.parametrize(
    ("key", "hint"),
    [
        ("remarks", None),
        ("comment", None),
        ("notes", None),
        ("momentun", "momentum"),
        ("LR", "learning_rate"),
        ("use", "use_nesterov"),
    ],
)
def test_a_name_is_suggested_only_when_it_is_close(write, key, hint):
    with pytest.raises(ConfigError, match="unknown key") as caught:
        schedule_from_config(write(f"{SECTION}  {key}: 1\n"))
    assert f"did you mean {hint!r}" in str(caught.value) if hint else "did you mean" not in str(caught.value)
