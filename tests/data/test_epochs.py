"""Epochs that are left early, looks at one batch, and the random numbers of transforms."""

import random
import warnings
from itertools import islice

import numpy as np
import paddle
import pytest

from paddle_lr import create_dataloader, set_seed


def numbers(mode="train", **options):
    return create_dataloader(list(range(20)), mode, 2, seed=0, **options)


def order(batches):
    return [number for batch in batches for number in batch.tolist()]


def epoch_order(epoch):
    (loader := numbers()).batch_sampler.set_epoch(epoch)
    return order(loader)


def test_the_loop_after_a_left_epoch_has_the_next_order():
    loader = numbers()
    assert [order(islice(loader, 3)) for _ in range(3)] == [epoch_order(epoch)[:6] for epoch in range(3)]


def test_until_then_a_save_keeps_the_position_and_a_look_changes_nothing():
    loader, resumed = numbers(), numbers()
    order(islice(loader, 3))
    next(iter(loader))
    resumed.set_state_dict(loader.state_dict())
    assert order(resumed) == epoch_order(0)[6:]
    assert loader.batch_index == 0 and order(loader) == epoch_order(1)


def test_set_epoch_or_a_load_decides_in_its_place():
    loader = numbers()
    order(islice(loader, 3))
    loader.batch_sampler.set_epoch(0)
    assert order(islice(loader, 3)) == epoch_order(0)[:6]
    loader.set_state_dict(loader.state_dict())
    assert loader.batch_index == 3 and order(islice(loader, 2)) == epoch_order(0)[6:10]
    assert loader.batch_index == 0 and order(loader) == epoch_order(1)


def test_the_eighth_look_in_a_row_warns():
    loader, evaluation = numbers(), numbers("eval")
    for epoch in range(2):
        assert {tuple(next(iter(loader)).tolist()) for _ in range(7)} == {tuple(epoch_order(epoch)[:2])}
        order(loader)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(20):
            next(iter(loader)), next(iter(evaluation))
    assert [str(warning.message)[:16] for warning in caught] == ["8 loops in a row"]


@pytest.mark.parametrize("mode", ["TRAIN", "training", "Training"])
def test_other_spellings_of_train(mode):
    assert order(numbers(mode)) == epoch_order(0)


def test_a_mode_that_could_mean_either_is_refused():
    with pytest.raises(ValueError, match="'pretrain' could mean"):
        numbers("pretrain")


def test_an_epoch_that_was_saved_unshuffled_in_the_mode_training_ends_so():
    saved = numbers("eval")
    order(islice(saved, 3))
    for _ in range(2):  # It may be saved again within that epoch.
        (loader := numbers("training")).set_state_dict(saved.state_dict())
        saved = loader
    assert order(loader) == list(range(6, 20)) and order(loader) == epoch_order(1)


def noisy(number):
    return np.float32([number, random.random(), np.random.rand(), paddle.rand([1]).item()])


class Numbers:
    def __iter__(self):
        return iter(range(20))


@pytest.mark.parametrize("data", [list(range(20)), Numbers()], ids=["indexed", "stream"])
def test_transforms_draw_the_same_after_a_resume_and_leave_the_loops_numbers_alone(data):
    def started(**options):
        return create_dataloader(data, batch_size=2, trans_fn=noisy, seed=0, **options)

    warnings.filterwarnings("ignore", "the stream cannot save")
    set_seed(1)
    expected_draws = noisy(0).tolist()
    set_seed(1)
    whole = order(started())
    assert noisy(0).tolist() == expected_draws
    left, resumed = started(), started()
    first = order(islice(left, 3))
    resumed.set_state_dict(left.state_dict())
    assert first + order(resumed) == whole == order(started(num_workers=1))
    assert len({draw for _, *draws in whole for draw in draws}) == 60
