import paddle
import pytest
from paddle import nn

from paddle_lr import from_config, import_paddle_checkpoint

DECAY = {"name": "ExponentialDecay", "learning_rate": 0.1, "gamma": 0.5}


def model_of(*names):
    return nn.LayerDict({name: nn.Linear(2, 2) for name in names})


def update(model, optimizer):
    model["b"](model["a"](paddle.ones([1, 2]))).square().sum().backward()
    optimizer.step()
    optimizer.clear_grad()
    return model["a"].weight.tolist()


@pytest.fixture
def old(tmp_path):
    model, scheduler = model_of("a", "b"), paddle.optimizer.lr.ExponentialDecay(0.1, 0.5)
    optimizer = paddle.optimizer.Adam(scheduler, parameters=model.parameters())
    for _ in range(2):
        update(model, optimizer)
        scheduler.step()
    files = [tmp_path / "old.pdparams", tmp_path / "old.pdopt"]
    for owner, file in zip((model, optimizer), files):
        paddle.save(owner.state_dict(), str(file))
    return files, update(model, optimizer)


def imported(files, clock, **rate):
    model = model_of("b", "a")
    optimizer, scheduler = from_config({"OPTIMIZER": {"name": "Adam", "learning_rate": DECAY | rate}}, model, 10)
    import_paddle_checkpoint(*files, model=model, optimizer=optimizer, clock=clock)
    return scheduler.last_epoch, update(model, optimizer)


@pytest.mark.parametrize(("clock", "step"), [("epochs", 20), ("steps", 2)])
def test_moments_follow_their_layers_and_the_clock_is_converted(old, clock, step):
    assert imported(old[0], clock, iter_step=clock == "steps") == (step, old[1])


def test_the_wrong_clock_shows_in_a_warning(old):
    with pytest.warns(UserWarning, match=r"from 0\.025 to 0\.1"):
        imported(old[0], "steps")


def test_paddlevideos_fractional_epochs(old):
    state = paddle.load(str(old[0][1]))
    state["LR_Scheduler"]["last_epoch"] = 2.2999999
    paddle.save(state, str(old[0][1]))
    assert imported(old[0], "epochs")[0] == 23
    with pytest.raises(ValueError, match="fractional epoch"):
        imported(old[0], "steps")


def test_swapped_or_damaged_files_are_named(old):
    with pytest.raises(ValueError, match=r"old\.pdopt cannot be loaded"):
        imported(old[0][::-1], "steps")
    old[0][1].write_bytes(old[0][1].read_bytes()[:50])
    with pytest.raises(ValueError, match=r"old\.pdopt cannot be loaded: it is damaged"):
        imported(old[0], "steps")
