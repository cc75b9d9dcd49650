import paddle
import pytest
from paddle import nn

from paddle_lr import describe

from .models import built, falls, near, net, weights

BY_BLOCK = {"all": {"params": "*", "layer_decay": {"rate": 0.9, "layers": "Block"}}}


def lines_of(optimizer):
    return [" ".join(line.split()) for line in str(describe(optimizer)).splitlines()]


def test_lines_gather_equal_settings_and_count_them():
    groups = {"embed": {"types": "Embedding", "frozen": True}, "head": {"params": "head.*", "beta2": 0.5}}
    model = net()
    model["blocks"][1].norm.weight.stop_gradient = True
    assert lines_of(built(model, name="AdamW", no_weight_decay_name="bias", groups=groups)) == [
        "group optimizer learning rate weight decay also tensors elements first parameter",
        "embed AdamW 0 0 frozen 1 6 embed.weight",
        "default AdamW 1 0.01 5 18 blocks.0.norm.weight",
        "default AdamW 1 0 6 12 blocks.0.norm.bias",
        "default AdamW 0 0 stop_gradient 1 2 blocks.1.norm.weight",
        "head AdamW 1 0.01 beta2 0.5 1 4 head.weight",
        "head AdamW 1 0 beta2 0.5 1 2 head.bias",
        "total 15 44",
    ]


def test_layer_decay_shows_while_a_warm_up_has_all_rates_at_0():
    rate = {"name": "WarmupLinear", "learning_rate": 1, "warmup": 2}
    lines = lines_of(built(net(), learning_rate=rate, groups=BY_BLOCK))
    assert [line.split()[2:4] for line in lines[1:-1]] == [["0", "0.729"], ["0", "0.81"], ["0", "0.9"], ["0", "0"]]


@pytest.mark.parametrize(
    ("groups", "text"),
    [(BY_BLOCK, "to 1"), ({f"g{i}": {"params": f"blocks.{i}.*"} for i in range(167)}, "more lines")],
)
def test_a_thousand_tensors_fit_a_screen(groups, text):
    rows = describe(built(net(167), name="AdamW", no_weight_decay_name="bias", groups=groups))
    lines = str(rows).splitlines()
    assert len(rows) == 1005 and len(lines) <= 24 and max(map(len, lines)) <= 120
    assert text in str(rows) and lines[-1].split() == ["total", "1,005", "2,684"]


def test_reading_changes_nothing_and_a_plateau_shows_at_once():
    plateau = {"name": "ReduceOnPlateau", "learning_rate": 1, "patience": 0, "factor": 0.5}
    optimizer = built(model := net(), groups={"head": {"params": "head.*", "learning_rate": plateau}})
    assert describe(optimizer)["head.bias"].learning_rate == 1
    assert (weights(model)["head.bias"] == 1).all() and list(optimizer.state_dict()) == ["LR_Scheduler"]
    falls(model, optimizer, update=lambda optimizer: (optimizer.step(), optimizer.clear_grad()))
    for metric in (1, 2):
        optimizer._learning_rate.observe(metric)
    assert describe(optimizer)["head.bias"].learning_rate == falls(model, optimizer)["head.bias"] == 0.5


def test_a_users_own_exemption_function_counts():
    model = net()
    optimizer = built(model, name="AdamW", weight_decay=0.5, apply_decay_param_fun=lambda name: ".b_" not in name)
    assert {name: row.weight_decay for name, row in describe(optimizer).items()} == near(falls(model, optimizer, 0))


def test_names_stay_text_and_a_hand_built_optimizer_is_refused():
    assert "\x1b" not in str(describe(built(net(), groups={"a\x1b[2J": {"params": "*"}})))
    with pytest.raises(TypeError, match="from_config or build_optimizer"):
        describe(paddle.optimizer.SGD(0.1, nn.Linear(1, 1).parameters()))
