"""Several parts, state of the user's, and what a save or a load notices."""

import os
import signal
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import paddle
import pytest
from paddle import nn

from paddle_lr import apply_update, create_dataloader, from_config, load_checkpoint, save_checkpoint, set_seed
from paddle_lr.checkpoint import disk, folder
from paddle_lr.paddle_internals import generators, store

from ..run.small import Counter, CursorStream, config, linear, loss_of, rows, values_of

pytestmark = pytest.mark.usefixtures("device")


def parts_of(model=None, **section):
    model = model or linear()
    return {"model": model, "optimizer": from_config(config({"max_steps": 40}, **section), model)[0]}


def update(parts):
    sum(parameter.sum() for parameter in parts["model"].parameters() if not parameter.stop_gradient).backward()
    apply_update(parts["optimizer"])


@pytest.mark.parametrize("several", [list, lambda items: dict(zip(("a/b", "rank"), items))])
def test_several_models_optimizers_and_loaders(tmp_path, several):
    def start():
        pairs = [parts_of(name=name) for name in ("Adam", "LARS")]
        loaders = [create_dataloader(data, batch_size=2, seed=0) for data in (rows(), CursorStream(rows()))]
        parts = {key: several([pair[key] for pair in pairs]) for key in ("model", "optimizer")}
        return pairs, loaders, {**parts, "loader": several(loaders)}

    def train(pairs, loaders, saves=False):
        for step, batches in enumerate(zip(*loaders), 1):
            for pair, batch in zip(pairs, batches):
                loss_of(pair["model"], batch).backward()
                apply_update(pair["optimizer"])
            if saves and step == 3:
                save_checkpoint(tmp_path, **first[2])
        return [values_of(pair["model"]) for pair in pairs]

    first, second = start(), start()
    ending = train(*first[:2], saves=True)
    with pytest.raises(ValueError, match="it has no optimizer;"):
        load_checkpoint(tmp_path, model=second[2]["model"], optimizer=second[0][0]["optimizer"])
    load_checkpoint(tmp_path, **second[2])
    assert train(*second[:2]) == ending


def test_state_comes_back_with_its_types(tmp_path):
    value = {
        1: (None, "é", b"\0"),
        (2, 3): [np.float32(0.5), np.arange(3), np.zeros(0), 2**70],
        "t": paddle.ones([2]).astype("bfloat16"),
    }
    save_checkpoint(tmp_path, **parts_of(), state={"own": Counter(value), "layer": (layer := nn.Linear(2, 2))})
    state = {"own": Counter(), "layer": nn.Linear(2, 2)}
    load_checkpoint(tmp_path, **parts_of(), state=state)
    assert (repr(state["own"].value), values_of(state["layer"])) == (repr(value), values_of(layer))
    with pytest.warns(UserWarning, match=r"has no state\.new|also has \['state\.layer', 'state\.own'\]") as caught:
        load_checkpoint(tmp_path, **parts_of(), state={"new": Counter()})
    assert len(caught) == 2
    with pytest.raises(TypeError, match=r"state\.own\['value'\] is a set"):
        save_checkpoint(tmp_path, **parts_of(), state={"own": Counter({1})})


def test_a_state_that_refuses_leaves_everything_as_it_was(tmp_path):
    class Strict(Counter):
        def set_state_dict(self, state):
            if state["value"] != self.value:
                raise KeyError("another value")

    update(saved := parts_of())
    update(saved)
    save_checkpoint(tmp_path, **saved, state={"first": Counter(1), "second": Counter(1)})
    with pytest.raises(KeyError):
        load_checkpoint(tmp_path, **(parts := parts_of()), state={"first": (first := Counter(0)), "second": Strict(0)})
    assert (first.value, values_of(parts["model"])) == (0, values_of(linear()))


def test_trainable_only_keeps_running_statistics_and_checks_the_frozen_weights(tmp_path):
    def start(seed):
        set_seed(seed)
        model = nn.Sequential(nn.Linear(300, 300), nn.BatchNorm1D(300), nn.Linear(300, 1))
        model[0].weight.stop_gradient = True
        return parts_of(model, learning_rate=0.1)

    saved = start(0)
    saved["model"](paddle.rand([2, 300]))
    update(saved)
    save_checkpoint(tmp_path, **saved, trainable_only=True)
    assert next(tmp_path.rglob("*.safetensors")).stat().st_size < 300 * 300
    load_checkpoint(tmp_path, **(same := start(0)))
    assert values_of(same["model"]) == values_of(saved["model"])
    with pytest.raises(ValueError, match=r"frozen ones are not those of the saved run: \['0\.weight'\]"):
        load_checkpoint(tmp_path, **start(1))


def test_weights_that_are_not_finite_replace_no_checkpoint(tmp_path):
    (parts := parts_of())["model"].weight.set_value(np.full([2, 1], 1e30, "float32"))
    save_checkpoint(tmp_path / "good", **parts)
    parts["model"].bias.set_value(np.float32([np.inf]))
    with pytest.raises(ValueError, match=r"\['bias'\] have NaN or infinity"):
        save_checkpoint(tmp_path / "good", **parts)
    with pytest.warns(UserWarning, match="NaN or infinity"):
        save_checkpoint(tmp_path / "to look at", **parts)
    load_checkpoint(tmp_path / "good", **parts)
    assert parts["model"].bias.item() == 0 and len(list((tmp_path / "good").iterdir())) == 2


def test_a_load_reports_other_settings_in_a_few_lines(tmp_path):
    def start(**section):
        return parts_of(nn.Sequential(*(nn.Linear(1, 1) for _ in range(50))), name="AdamW", **section)

    save_checkpoint(tmp_path, **start())
    with pytest.warns(UserWarning, match=r"\n  0\.bias, 1\.bias and 48 more: weight decay from 0\.01 to 0$"):
        load_checkpoint(tmp_path, **start(no_weight_decay_name="bias"))
    with pytest.warns(UserWarning, match=r"(?s)factor from 1 to .*and 90 more parameters") as caught:
        load_checkpoint(tmp_path, **start(groups={"all": {"params": "*", "layer_decay": 0.9}}))
    assert len(str(caught[0].message).splitlines()) == 7
    (parts := start())["model"][3].bias.stop_gradient = True
    with pytest.warns(UserWarning, match=r"3\.bias: stop_gradient from False to True"):
        load_checkpoint(tmp_path, **parts)


@pytest.mark.parametrize("kind", [list, CursorStream])
@pytest.mark.parametrize(("saves", "loads", "total"), [(2, 4, 8), (2, 6, 10), (6, 6, 6)])
def test_a_load_inside_the_loop_rolls_the_loader_back(tmp_path, kind, saves, loads, total):
    parts, seen = parts_of() | {"loader": create_dataloader(kind(range(12)), batch_size=2, seed=0)}, []
    for batch in parts["loader"]:
        update(parts)
        seen.append(batch.tolist())
        if len(seen) == saves:
            save_checkpoint(tmp_path, **parts)
        if len(seen) == loads:
            load_checkpoint(tmp_path, **parts)
    assert len(seen) == total and sorted(sample for batch in seen[:saves] + seen[loads:] for sample in batch) == list(
        range(12)
    )


def test_a_rollback_into_an_earlier_epoch_warns(tmp_path):
    save_checkpoint(tmp_path, **(parts := parts_of() | {"loader": create_dataloader(range(4), batch_size=2, seed=0)}))
    list(parts["loader"])
    next(batches := iter(parts["loader"]))
    load_checkpoint(tmp_path, **parts)
    with pytest.warns(UserWarning, match="from epoch 1 to epoch 0"):
        assert len(list(batches)) == 2


def test_a_handler_that_saves_during_a_save_runs_after_it(tmp_path, monkeypatch):
    parts, sync, signals = parts_of(), disk.sync, [signal.SIGUSR1]

    def interrupted(path):
        if signals and threading.current_thread() is threading.main_thread():
            signal.raise_signal(signals.pop())
        sync(path)

    monkeypatch.setattr(disk, "sync", interrupted)
    before = signal.signal(signal.SIGUSR1, lambda *_: save_checkpoint(tmp_path, **parts, extra="handler"))
    try:
        save_checkpoint(tmp_path, **parts, extra="loop")
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert load_checkpoint(tmp_path, **parts) == "handler"


def test_a_load_during_another_processs_save(tmp_path, monkeypatch):
    parts, mapped_whole, saves = parts_of(), folder._mapped_whole, [2, 1]
    save_checkpoint(tmp_path, **parts, extra=0)

    def overtaken(*arguments):
        if saves:
            save_checkpoint(tmp_path, **parts, extra=saves.pop())
        return mapped_whole(*arguments)

    monkeypatch.setattr(folder, "_mapped_whole", overtaken)
    assert load_checkpoint(tmp_path, **parts) == 2


def test_a_generator_that_hides_its_state_as_on_windows(tmp_path, monkeypatch):
    monkeypatch.delattr(type(generators.cpu_generator().get_state()), "__getstate__")
    monkeypatch.delattr(type(generators.cpu_generator().get_state()), "__setstate__")
    save_checkpoint(tmp_path, **(parts := parts_of()))
    expected = paddle.rand([3]).tolist()
    load_checkpoint(tmp_path, **parts)
    assert paddle.rand([3]).tolist() == expected


def test_a_surrogate_pair_in_a_key_and_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    save_checkpoint("~/run", **parts_of(), extra={"\ud83d\ude00": 1, "\uffff": 2})
    assert os.listdir(tmp_path) == ["run"]
    assert load_checkpoint("~/run", **parts_of()) == {"\U0001f600": 1, "\uffff": 2}


def test_version_2_opens():
    parts = parts_of(name="Adam") | {"loader": create_dataloader(CursorStream(range(12)), batch_size=2)}
    extra = load_checkpoint(
        Path(__file__).with_name("checkpoint_v2"), **parts, state={"counter": (counter := Counter())}
    )
    assert (extra, counter.value.tolist(), next(iter(parts["loader"])).tolist()) == ("version 2", [7], [6, 7])
    update(parts)
    assert values_of(parts["model"]) == pytest.approx([0.200811, 0.200811, -0.299189], abs=1e-6)


def test_rank_0_says_that_it_waits_alone(monkeypatch):
    arrivals = mock.Mock(**{"add.side_effect": [1, 1, 1, 2]})
    monkeypatch.setattr(paddle.base.core, "create_or_get_global_tcp_store", lambda: arrivals)
    monkeypatch.setattr(paddle.distributed, "get_world_size", lambda: 2)
    monkeypatch.setattr(store, "_PATIENCE", 0)
    with pytest.warns(UserWarning, match="on every rank") as caught:
        store.wait_for_all_ranks()
    assert len(caught) == 1


def test_the_library_of_safetensors_reads_the_file(tmp_path):
    library, model = pytest.importorskip("safetensors.numpy"), paddle.nn.Linear(3, 1)
    model.register_buffer("odd", paddle.ones([3], "bool"))
    save_checkpoint(tmp_path, model=model, optimizer=paddle.optimizer.SGD(0.1, model.parameters()))
    found = library.load_file(next(tmp_path.rglob("*.safetensors")))
    assert {key: tensor.tolist() for key, tensor in found.items()} == {
        f"model/{n}": it.tolist() for n, it in model.state_dict().items()
    }
