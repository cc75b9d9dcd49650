"""State that a checkpoint holds beside the tensors of an optimizer: pending gradients, and a user's plain values."""

import warnings

import paddle
import pytest

import paddle_lr
from paddle_lr import apply_update, create_dataloader, from_config, load_checkpoint, save_checkpoint

from ..run.small import config, finished, linear, loss_of, rows, started, values_of

pytestmark = pytest.mark.usefixtures("device")

OPTIMIZERS = {
    "Paddle's": lambda model: from_config(config(learning_rate=0.1), model)[0],
    "ours": lambda model: paddle_lr.Lion(0.1, parameters=model.parameters()),
    "by hand": lambda model: paddle.optimizer.Momentum(0.1, parameters=model.parameters()),
}


def _by_model(model, optimizer):
    optimizer.step()
    model.clear_gradients()


def parts_for(kind):
    model = linear()
    return {"model": model, "optimizer": OPTIMIZERS[kind](model), "loader": create_dataloader(rows(12), seed=0)}


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("update", [lambda _, optimizer: apply_update(optimizer), _by_model])
@pytest.mark.parametrize("stop", [0, 1, 5])
def test_a_save_in_the_middle_of_an_accumulation_resumes_exactly(tmp_path, kind, update, stop):
    def train(stop=None, is_resumed=False):
        model, optimizer, loader = (parts := parts_for(kind)).values()
        if is_resumed:
            load_checkpoint(tmp_path, **parts)
        for index, batch in enumerate(loader, loader.batch_index):
            loss_of(model, batch).backward()
            if index % 4 == 3:
                update(model, optimizer)
            if index == stop:
                return save_checkpoint(tmp_path, **parts)
        return values_of(model)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        train(stop)
    assert len(caught) == (kind == "by hand" and update is _by_model and stop == 5)  # Only there is it in doubt.
    assert train(is_resumed=True) == train()


@pytest.mark.parametrize("kind", ["Paddle's", "ours"])
def test_gradients_that_an_update_has_used_are_not_kept(tmp_path, kind):
    parts, resumed = parts_for(kind), parts_for(kind)
    parts["model"].bias.sum().backward()
    parts["optimizer"].step()
    save_checkpoint(tmp_path, **parts)
    load_checkpoint(tmp_path, **resumed)
    resumed["model"].bias.sum().backward()
    assert resumed["model"].bias.grad.item() == 1


class Harmonic(paddle.optimizer.Optimizer):
    takes_groups = True

    def __init__(self, learning_rate, parameters):
        super().__init__(learning_rate, parameters)
        self.counts = {"calls": 0, "seen": []}

    def _create_accumulators(self, block, parameters):
        for parameter in parameters:
            self._add_accumulator("sum", parameter)

    def _append_optimize_op(self, block, pair):
        self.counts = {"calls": self.counts["calls"] + 1, "seen": [pair[1].clone()]}
        (total := self._get_accumulator("sum", pair[0])).add_(pair[1])
        pair[0].set_value(pair[0] - self._create_param_lr(pair) * total / self.counts["calls"])

    def state_dict(self):
        return {**super().state_dict(), "counts": self.counts}

    def set_state_dict(self, state):
        self.counts = state["counts"]
        super().set_state_dict({key: value for key, value in state.items() if key != "counts"})


@pytest.mark.parametrize(
    "section",
    [
        {"name": "Harmonic"},
        {"name": "Harmonic", "ema": {}},
        {"groups": {"b": {"params": "bias", "optimizer": "Harmonic"}}},
    ],
    ids=str,
)
def test_a_users_plain_values_are_resumed(tmp_path, clean_registries, section):
    paddle_lr.register_optimizer(Harmonic)
    run, model = started(config(**section), output_dir=tmp_path)
    for batch in run:
        run.backward(loss_of(model, batch))
        if run.step == 4:
            run.stop()
    assert finished(*started(config(**section), output_dir=tmp_path)) == finished(*started(config(**section)))


@pytest.mark.parametrize("name", ["SGD", "Lion"])
def test_they_are_not_dropped_in_silence(tmp_path, name):
    model = linear()
    save_checkpoint(tmp_path, model=model, optimizer=Harmonic(0.1, model.parameters()))
    with pytest.raises(ValueError, match=r"has \['counts'\]"):
        load_checkpoint(tmp_path, model=model, optimizer=paddle_lr.build_optimizer({"name": name}, 0.1, model))
