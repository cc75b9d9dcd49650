import random
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import paddle
import pytest

from paddle_lr import check_args, set_seed


def draws(seed):
    set_seed(seed)
    return random.random(), np.random.rand(), paddle.rand([1]).item()


def test_set_seed_seeds_all_three_generators():
    assert draws(1) == draws(1)
    assert all(first != second for first, second in zip(draws(1), draws(2)))


@pytest.mark.parametrize("seed", [-1, 2**32, 1.5, None])
def test_a_refused_seed_changes_nothing(seed):
    before = random.getstate()
    with pytest.raises(ValueError, match=r"(?i)seed"):
        set_seed(seed)
    assert random.getstate() == before


def test_check_args_creates_the_folder_and_lower_cases_the_dataset(tmp_path):
    args = Namespace(output_dir=str(tmp_path / "a" / "b"), overwrite_output=False, dataset="SST-2")
    check_args(args)
    assert (tmp_path / "a" / "b").is_dir()
    assert args.dataset == "sst-2"


@pytest.mark.parametrize("kind", [str, Path])
def test_the_script_writes_where_check_args_has_looked(tmp_path, monkeypatch, kind):
    monkeypatch.setenv("HOME", str(tmp_path))
    check_args(args := Namespace(output_dir=kind("~/out")))
    assert args.output_dir == kind(tmp_path / "out")


def test_a_used_folder_needs_overwrite_and_keeps_its_files(tmp_path):
    (tmp_path / ".weights").write_text("precious")
    args = Namespace(output_dir=tmp_path, overwrite_output=False, dataset="SST-2")
    with pytest.raises(ValueError, match="not empty"):
        check_args(args)
    assert args.dataset == "SST-2"
    args.overwrite_output = True
    check_args(args)
    assert (tmp_path / ".weights").read_text() == "precious"


def test_a_file_in_the_way_is_named(write):
    with pytest.raises(ValueError, match=r"taken.*cannot be used as a folder"):
        check_args(Namespace(output_dir=write("x", "taken"), overwrite_output=True))


def test_racing_callers_all_succeed(tmp_path):
    folders = [tmp_path / str(round_) / "deep" / "out" for round_ in range(20)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(check_args, [Namespace(output_dir=folder) for folder in folders for _ in range(8)]))
    assert all(folder.is_dir() for folder in folders)
