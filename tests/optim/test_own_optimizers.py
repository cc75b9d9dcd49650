"""Which classes take groups."""

import copy

import paddle
import pytest

from paddle_lr import ConfigError, Lion, apply_update, describe, from_config, register_optimizer

from ..devices import enabled_scaler
from .models import built, falls, near, net, ones, ramp

pytestmark = pytest.mark.usefixtures("clean_registries")
GROUPS = {
    "head": {"params": "head.*", "learning_rate": 0.5, "weight_decay": 1},
    "embed": {"params": "embed.*", "frozen": True},
}


class Halving(paddle.optimizer.Optimizer):
    updates = 0

    def __init__(self, learning_rate, parameters, weight_decay=None, momentum=0.0):
        super().__init__(learning_rate, parameters, weight_decay)

    def _append_optimize_op(self, block, param_and_grad):
        parameter, gradient = param_and_grad
        parameter.set_value(parameter - self._create_param_lr(param_and_grad) * gradient / 2)
        self.updates += 1


def declared(name, base=Halving, **methods):
    return register_optimizer(type(name, (base,), {"takes_groups": True, **methods})).__name__


def test_a_declared_class_takes_groups_and_can_be_a_groups_optimizer():
    model = net(blocks=1)
    moved = falls(model, optimizer := built(model, name=declared("Own"), groups=GROUPS))
    assert [moved[name] for name in ("embed.weight", "head.bias", "blocks.0.norm.bias")] == [0, 0.5, 0.5]
    assert optimizer.updates == 8
    model = net()
    moved = falls(model, built(model, groups={"head": {"params": "head.*", "optimizer": "own"}}))
    assert (moved["head.bias"], moved["embed.weight"]) == (0.5, 1)
    with pytest.raises(ConfigError, match="cannot follow a schedule for it"):
        built(net(), name="Own", momentum=ramp(0, 0.5))


def test_a_subclass_that_leaves_the_update_alone_needs_no_declaration():
    register_optimizer(type("Renamed", (paddle.optimizer.AdamW,), {}))
    moved = [falls(model := net(), built(model, name=name, groups=GROUPS)) for name in ("Renamed", "AdamW")]
    assert moved[0] == moved[1]


def test_a_class_from_a_newer_paddle_is_refused_by_name():
    register_optimizer(type("Newer", (Halving,), {"__module__": "paddle.optimizer.newer"}))
    with pytest.raises(ConfigError, match=r"groups: Newer .*takes_groups = True"):
        built(net(), name="Newer", groups=GROUPS)


@pytest.mark.parametrize("base", [paddle.optimizer.SGD, paddle.optimizer.Momentum, paddle.optimizer.AdamW])
def test_a_class_without_groups_still_honours_exemptions(base):
    register_optimizer(type("Logging", (base,), {"step": lambda self: base.step(self)}))
    model = net()
    optimizer = built(model, name="Logging", weight_decay=0.5, no_weight_decay_name="bias")
    assert [describe(optimizer)[f"head.{name}"].weight_decay for name in ("weight", "bias")] == [0.5, 0]
    moved = falls(model, optimizer, gradient=0)
    assert (moved["head.weight"], moved["head.bias"]) == near((0.5, 0))


def at_the_global_rate(self, block, pair):
    pair[0].set_value(pair[0] - self.get_lr() * pair[1])


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"_append_optimize_op": at_the_global_rate}, "_create_param_lr"),
        ({"step": lambda _: None}, "_append_optimize_op"),
    ],
)
def test_a_false_declaration_is_found_at_build_time(methods, message):
    with pytest.raises(ConfigError, match=f"Boastful cannot give each parameter.*{message}"):
        built(net(), name=declared("Boastful", **methods), groups=GROUPS)


def test_a_step_of_its_own_cannot_be_one_of_several():
    name = declared("Logging", paddle.optimizer.SGD, step=lambda self: paddle.optimizer.SGD.step(self))
    assert falls(model := net(), built(model, name=name, groups=GROUPS))["head.bias"] == 1
    with pytest.raises(ConfigError, match=r"Logging has a step\(\) of its own"):
        built(net(), groups={"head": {"params": "head.*", "optimizer": name}})


def test_a_paddle_without_a_hook_is_found_at_build_time(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ConfigError, match="no method _create_param_lr"):
        patch.delattr(paddle.optimizer.Optimizer, "_create_param_lr")
        built(net(), groups=GROUPS)
    monkeypatch.setattr(paddle.optimizer.SGD, "_append_optimize_op", at_the_global_rate)
    with pytest.raises(ConfigError, match="does not take its learning rate from _create_param_lr"):
        built(net(), groups=GROUPS)


def test_a_decay_of_its_own_cannot_differ_by_group_or_step():
    def init(self, learning_rate, parameters, weight_decay=0.0, apply_decay_param_fun=None):
        Halving.__init__(self, learning_rate, parameters)

    name = declared("OwnDecay", __init__=init)
    for keys in ({"weight_decay": 0.5, "groups": GROUPS}, {"weight_decay": ramp(0, 1)}):
        with pytest.raises(ConfigError, match="weight_decay: OwnDecay applies weight decay in a way of its own"):
            built(net(), name=name, **keys)


@pytest.mark.parametrize("hook", ["append_regularization_ops", "_create_regularization_of_grad"])
def test_a_subclasss_own_regularization_still_runs(hook):
    def all_doubled(self, pairs, regularization=None):
        return [(p, 2 * g) for p, g in paddle.optimizer.SGD.append_regularization_ops(self, pairs, regularization)]

    def doubled(self, *arguments):
        return 2 * paddle.optimizer.SGD._create_regularization_of_grad(self, *arguments)

    register_optimizer(type("Doubling", (paddle.optimizer.SGD,), {hook: all_doubled if "ops" in hook else doubled}))
    moved = falls(model := net(), built(model, name="Doubling", weight_decay=0.5, groups=GROUPS))
    assert (moved["blocks.0.norm.bias"], moved["head.bias"]) == (3, 2)


def test_a_sparse_gradient_is_made_dense_for_a_class_of_ones_own():
    model = ones(paddle.nn.Embedding(3, 1, sparse=True))
    optimizer = built(model, name=declared("Own"))
    model(paddle.to_tensor([1])).sum().backward()
    optimizer.step()
    assert model.weight.tolist() == [[1], [0.5], [1]]


def sgd_with(**methods):
    """Build a user's subclass of SGD with a clip at 1, and give its weight a gradient of 0.1."""
    register_optimizer(type("Custom", (paddle.optimizer.SGD,), methods))
    model = paddle.nn.Linear(1, 1, paddle.nn.initializer.Constant(0), bias_attr=False)
    section = {"name": "Custom", "learning_rate": 1, "grad_clip": {"name": "ClipGradByGlobalNorm", "value": 1}}
    (model.weight.sum() * 0.1).backward()
    return model, from_config({"OPTIMIZER": section}, model)[0]


def test_a_class_that_changes_the_gradients_does_so_before_the_clip():
    def amplified(self, loss, startup_program, params_grads):
        pairs = [(parameter, 100 * gradient) for parameter, gradient in params_grads]
        return paddle.optimizer.SGD._apply_optimize(self, loss, startup_program, pairs)

    model, optimizer = sgd_with(_apply_optimize=amplified)
    optimizer.step()
    assert model.weight.item() == pytest.approx(-1)


def test_a_class_keeps_its_methods_for_the_state_and_may_call_them_in_its_constructor():
    def construct(self, learning_rate, parameters, grad_clip):
        paddle.optimizer.SGD.__init__(self, learning_rate, parameters, grad_clip=grad_clip)
        self.first = self.state_dict()

    _, optimizer = sgd_with(
        __init__=construct, state_dict=lambda _, full=True: {"full": full}, load_state_dict=lambda *_: "mine"
    )
    assert (optimizer.first, optimizer.state_dict(full=False)) == ({"full": True}, {"full": False})
    assert optimizer.load_state_dict({}) == "mine"


def test_an_attribute_that_we_need_is_not_overwritten():
    with pytest.raises(ValueError, match="attribute `updater`"):
        sgd_with(updater=1)


def test_a_step_of_its_own_does_not_skip_for_ever():
    model, optimizer = sgd_with(step=lambda _: None)
    scaler = enabled_scaler(use_dynamic_loss_scaling=False)
    with pytest.raises(FloatingPointError, match="weight"):
        for _ in range(60):
            scaler.scale(model.weight.sum() * float("nan")).backward()
            apply_update(optimizer, scaler)


def test_a_shallow_copy_steps_at_its_own_rate():
    model = paddle.nn.Linear(1, 1)
    twin = copy.copy(Lion(0.1, parameters=model.parameters()))
    twin.set_lr(0.5)
    model.bias.sum().backward()
    twin.step()
    assert model.bias.item() == -0.5
