import pickle

import paddle
import pytest
from paddle.optimizer.lr import LRScheduler

from paddle_lr import ConfigError, build_lr, build_optimizer, custom_lr, register_lr_scheduler, register_optimizer

from ..support import rates

pytestmark = pytest.mark.usefixtures("clean_registries")


class HalveEachEpoch(LRScheduler):
    """Each rate comes from the one before, so jumping to a step would give a wrong one."""

    def __init__(self, learning_rate, num_iters, factor=0.5):
        self.num_iters, self.factor = num_iters, factor
        super().__init__(learning_rate)

    def get_lr(self):
        return self.last_lr * (self.factor if self.last_epoch and self.last_epoch % self.num_iters == 0 else 1)


class Doubled(LRScheduler):
    def __init__(self, learning_rate):
        self.inner = learning_rate
        super().__init__()

    def get_lr(self):
        self.inner.step(self.last_epoch)
        return 2 * self.inner()


class MySGD(paddle.optimizer.SGD):
    pass


HALVING = {"name": "HalveEachEpoch", "learning_rate": "1e0", "iter_step": True}


@pytest.mark.parametrize(
    ("register", "cls", "build"),
    [
        (register_lr_scheduler, HalveEachEpoch, lambda name: build_lr(HALVING | {"name": name}, 1).lr_at(2)),
        (
            register_optimizer,
            MySGD,
            lambda name: build_optimizer({"name": name}, 0.25, paddle.nn.Linear(1, 1)).get_lr(),
        ),
    ],
)
def test_three_ways_to_register_and_no_duplicates(register, cls, build):
    assert register(cls) is register(name="second")(cls) is register(cls, "third") is cls
    assert [build(name) for name in (cls.__name__, "second", "third")] == [0.25] * 3
    with pytest.raises(ValueError, match="already registered"):
        register(cls)
    with pytest.raises(TypeError, match="subclass"):
        register(dict)


def test_a_built_in_name_cannot_be_taken_and_a_new_one_joins_custom_lr():
    with pytest.raises(ValueError, match="already registered"):
        register_lr_scheduler(Doubled, "StepDecay")
    register_lr_scheduler(Doubled, "Cosine")
    assert custom_lr.Cosine is Doubled
    with pytest.raises(ConfigError, match="letter case"):
        build_lr({"name": "COSINE"}, 1)


def test_a_plain_scheduler_nests_previews_and_resumes():
    register_lr_scheduler(HalveEachEpoch)
    inner = {"name": "HalveEachEpoch", "learning_rate": 1}
    cfg = {
        "name": "LinearWarmup",
        "iter_step": True,
        "warmup_steps": 1,
        "start_lr": 0,
        "end_lr": 1,
        "learning_rate": inner,
    }
    scheduler, restored = build_lr(cfg, 2), build_lr(cfg, 2)
    assert scheduler.lr_at(7) == 0.125
    assert rates(scheduler, 4) == [0, 1, 1, 0.5]
    restored.set_state_dict(scheduler.state_dict())
    unpickled = pickle.loads(pickle.dumps(scheduler))
    assert rates(restored, 6) == rates(unpickled, 6) == [0.5, 0.25, 0.25, 0.125, 0.125, 0.0625]


def test_a_plain_scheduler_can_be_the_outer_one():
    register_lr_scheduler(Doubled)
    inner = {"name": "ExponentialDecay", "learning_rate": 1, "gamma": 0.5}
    assert rates(build_lr({"name": "Doubled", "learning_rate": inner}, 1), 3) == [2, 1, 0.5]
    with pytest.raises(ConfigError, match="metrics would not reach"):
        build_lr({"name": "Doubled", "learning_rate": {"name": "ReduceOnPlateau", "learning_rate": 1}}, 1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"factr": 1}, "did you mean 'factor'"),
        ({"factor": "half"}, "factor: expected a number"),
        ({"learning_rate": -1}, "negative"),
        ({"iter_step": False}, "iter_step: true"),
    ],
)
def test_a_plain_schedulers_signature_is_its_schema(changes, message):
    register_lr_scheduler(HalveEachEpoch)
    with pytest.raises(ConfigError, match=message):
        build_lr(HALVING | changes, 2)


def test_entry_points(tmp_path, monkeypatch):
    info = tmp_path / "plugin-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: plugin\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        f"[paddle_lr.schedulers]\nplugged = {__name__}:HalveEachEpoch\nbroken = absent_module:Thing\n"
        f"sgdr = {__name__}:Doubled\n[paddle_lr.optimizers]\nPluggedSGD = {__name__}:MySGD\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert build_lr(HALVING | {"name": "plugged"}, 1).lr_at(1) == 0.5
    assert isinstance(build_optimizer({"name": "PluggedSGD"}, 0.1, paddle.nn.Linear(1, 1)), MySGD)
    for name, message in [("broken", "failed to load"), ("sgdr", "claimed by"), ("pluged", "did you mean 'plugged'")]:
        with pytest.raises(ConfigError, match=message):
            build_lr({"name": name}, 1)


def test_an_interrupted_preview_changes_nothing():
    interruptions = [KeyboardInterrupt]

    @register_lr_scheduler
    class Interrupted(LRScheduler):
        def get_lr(self):
            if self.last_epoch == 2 and interruptions:
                raise interruptions.pop()
            return float(self.last_epoch)

    scheduler = build_lr({"name": "Interrupted"}, 1)
    with pytest.raises(KeyboardInterrupt):
        scheduler.lr_at(3)
    assert rates(scheduler, 5) == [0, 1, 2, 3, 4]


def test_kwargs_may_take_num_iters_or_pass_everything_on():
    @register_lr_scheduler
    class Taking(paddle.optimizer.lr.StepDecay):
        def __init__(self, **kwargs):
            super().__init__(1.0, kwargs["num_iters"], kwargs.get("gamma", 0.5))

    @register_lr_scheduler
    class Passing(paddle.optimizer.lr.StepDecay):
        def __init__(self, **kwargs):
            super().__init__(1.0, 2, **kwargs)

    for name in ("Taking", "Passing"):
        assert rates(build_lr({"name": name, "iter_step": True, "gamma": 0.25}, 2), 3) == [1, 1, 0.25]
    with pytest.warns(UserWarning, match="did you mean 'gamma'"):
        build_lr({"name": "Taking", "iter_step": True, "gama": 0.25}, 2)
