import json
import os
import stat
from itertools import islice

import paddle
import pytest
from paddle import nn

from paddle_lr import create_dataloader, load_checkpoint, save_checkpoint

from .runs import Net, Run, section


@pytest.fixture
def saved(tmp_path):
    run = Run()
    list(islice(updates := run.updates(), 3))
    run.save(tmp_path / "run")
    updates.close()
    return tmp_path / "run"


def assert_refused(run, path, message):
    weights = run.weights()
    with pytest.raises(ValueError, match=message):
        run.load(path)
    assert run.weights() == weights
    assert (run.scheduler.last_epoch, run.loader.batch_sampler.consumed_samples) == (0, 0)
    assert list(run.optimizer.state_dict()) == ["LR_Scheduler"]


def flipped(data):
    return data[:-200] + bytes([data[-200] ^ 1]) + data[-199:]


@pytest.mark.parametrize("name", ["checkpoint.json", "tensors.safetensors"])
@pytest.mark.parametrize("damage", [flipped, lambda data: data[:-1], lambda data: b""])
def test_a_damaged_file_is_named_and_can_be_saved_over(saved, name, damage):
    (file,) = saved.rglob(name)
    file.write_bytes(damage(file.read_bytes()))
    assert_refused(run := Run(), saved, f"{name} is .*damaged")
    run.save(saved, extra=1)
    assert run.load(saved) == 1


def test_a_newer_checkpoint_is_neither_read_nor_replaced(saved):
    manifest = saved / "checkpoint.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "version": 3}))
    assert_refused(Run(), saved, r"checkpoint\.json has version 3.*upgrade")
    with pytest.raises(ValueError, match="version 3"):
        Run().save(saved)


def test_another_model_optimizer_or_dataset(saved):
    assert_refused(
        Run(model=Net(("first", "second", "new"))), saved, r"checkpoint\.json.*lacks \['new.*surplus \['rare"
    )
    (wide := Net()).rare = nn.Linear(3, 4)
    assert_refused(Run(model=wide), saved, r"rare.weight is float32 \[3, 3\], and the model's is float32 \[3, 4\]")
    assert_refused(Run(section("Momentum")), saved, "Momentum keeps")
    (run := Run()).parts["loader"] = create_dataloader(range(9))
    assert_refused(run, saved, "`samples` is 23, and the loader's is 9")


def test_no_checkpoint(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"checkpoint\.json"):
        Run().load(tmp_path)


@pytest.mark.parametrize("name", ["notes.txt", "checkpoint.json"])
def test_a_folder_with_other_files_is_refused(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(ValueError, match=f"holds .*{name}.* and no checkpoint"):
        Run().save(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["{}"]


def test_other_files_beside_a_checkpoint_stay(saved):
    (ours,) = saved.glob("state-*")
    (saved / "state-0123456789abcdef").mkdir()
    files = [saved / "notes.txt", ours / "notes.txt", saved / "state-0123456789abcdef" / "tensors.safetensors"]
    for file in files:
        file.touch()
    Run().save(saved)
    assert all(file.exists() for file in files)
    assert not (ours / "tensors.safetensors").exists()


def test_everything_is_synced_before_the_manifest_is_replaced(saved, monkeypatch):
    synced, fsync, old = [], os.fsync, (saved / "checkpoint.json").read_text()

    def record(descriptor):
        synced.append((os.fstat(descriptor).st_ino, (saved / "checkpoint.json").read_text() == old))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", record)
    Run().save(saved)
    assert {(path.stat().st_ino, True) for path in (saved, *saved.rglob("*"))} <= set(synced)
    assert synced[-1] == (saved.stat().st_ino, False)
    assert len({stat.S_IMODE(path.stat().st_mode) for path in saved.rglob("*.*")}) == 1


def test_a_full_disk_leaves_the_last_checkpoint(saved, monkeypatch):
    def full(descriptor):
        raise OSError("No space left on device")

    before = set(saved.rglob("*"))
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        Run().save(saved)
    assert set(saved.rglob("*")) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"extra": {"a": [{1: 2}]}}, r"extra\['a'\]\[0\] has the key 1"),
        ({"extra": {"a": {1}}}, "is a set"),
        ({"loader": paddle.io.DataLoader(paddle.io.TensorDataset([paddle.ones([2, 1])]))}, "create_dataloader"),
        ({"model": nn.Linear(1, 1)}, "which the model lacks"),
    ],
)
def test_what_cannot_be_saved(tmp_path, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        save_checkpoint(tmp_path / "run", **Run().parts | options)
    assert not (tmp_path / "run").exists()


def test_the_model_alone(saved):
    load_checkpoint(saved, model=(model := Net()), optimizer=None)
    (run := Run()).load(saved)
    assert model.first.weight.tolist() == run.net.first.weight.tolist()


def test_a_save_that_could_not_be_loaded_leaves_the_last_one(tmp_path, monkeypatch):
    (run := Run()).save(tmp_path, extra="small")
    monkeypatch.setattr("paddle_lr.checkpoint.folder._LARGEST_MANIFEST", 10**6)
    with pytest.raises(ValueError, match="larger than the limit"):
        run.save(tmp_path, extra="x" * 10**6)
    assert run.load(tmp_path) == "small"


def test_state_that_cannot_be_held_is_refused(tmp_path):
    model = paddle.nn.Linear(1, 1)
    inner = paddle.optimizer.SGD(0.1, model.parameters())
    with pytest.raises(TypeError, match="LookAhead keeps state"):
        save_checkpoint(tmp_path, model=model, optimizer=paddle.incubate.LookAhead(inner))
    model.register_buffer("phase", paddle.to_tensor([1j], "complex128"))
    with pytest.raises(TypeError, match="phase is complex128"):
        save_checkpoint(tmp_path, model=model, optimizer=inner)
