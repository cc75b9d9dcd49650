import json
import random
import sys
from itertools import islice
from unittest import mock

import numpy as np
import paddle
import pytest
from hypothesis import given
from hypothesis import strategies as st

from paddle_lr import ShardedBatchSampler, apply_update, create_dataloader, gather_predictions

from ..run.small import CursorStream, Stream


def on_rank(rank, count, *arguments, **options):
    with mock.patch("paddle_lr.data.loader.data_rank_and_count", return_value=(rank, count)):
        return create_dataloader(*arguments, **{"seed": 0, **options})


def flat(batches):
    return [sample for batch in batches for sample in batch.tolist()]


@given(st.integers(4, 40), st.integers(1, 4), st.integers(1, 5), st.booleans())
def test_ranks_get_as_many_batches_and_no_sample_twice(size, count, batch_size, drop_last):
    drop_last &= size >= count * batch_size
    shares = [
        list(on_rank(rank, count, Stream(range(size)), "train", batch_size, drop_last=drop_last))
        for rank in range(count)
    ]
    samples = sorted(sample for share in shares for sample in flat(share))
    assert len(set(map(len, shares))) == 1 and samples == list(range(len(samples)))
    assert size - len(samples) < (count * batch_size if drop_last else count)


class Shuffling(paddle.io.IterableDataset):
    """It shuffles by the global generators, and splits itself over Paddle's workers."""

    def __iter__(self):
        samples, worker = np.random.permutation(12).tolist(), paddle.io.get_worker_info()
        random.shuffle(samples)
        return iter(samples[worker.id :: worker.num_workers] if worker else samples)


@pytest.mark.parametrize("num_workers", [0, 2])
def test_a_stream_that_shuffles_has_one_order_on_all_ranks_and_leaves_the_generators_alone(num_workers):
    loaders, epochs = [on_rank(rank, 2, Shuffling(), "train", 2, num_workers=num_workers) for rank in range(2)], []
    for _ in range(2):
        epochs.append([])
        for rank, loader in enumerate(loaders):
            random.seed(rank)
            epochs[-1] += flat(loader)
            assert random.random() == random.Random(rank).random()
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(12)) and epochs[0] != epochs[1]


@pytest.mark.parametrize("workers", [(0, 0), (2, 1)])
def test_with_a_cursor_a_resume_reads_nothing_again(workers):
    first, second = (
        create_dataloader(CursorStream(range(20)), "train", 3, seed=0, num_workers=count) for count in workers
    )
    seen = flat(islice(first, 4))
    second.set_state_dict(first.state_dict())
    assert (second.batch_index, seen + flat(second), second.dataset.reads) == (4, list(range(20)), 8)
    assert (second.batch_sampler.epoch, flat(second)) == (1, list(range(20)))


def test_without_a_cursor_it_skips_and_says_so():
    first, second, shorter = (create_dataloader(Stream(range(size)), "train", 3, seed=0) for size in (20, 20, 5))
    seen = flat(islice(first, 4))
    for loader in (second, shorter):
        loader.set_state_dict(first.state_dict())
    with pytest.warns(UserWarning, match="cannot save its position.*skips 12 samples"):
        assert seen + flat(second) == list(range(20))
        with pytest.raises(ValueError, match="has 5 samples, but the run had read 12"):
            flat(shorter)


def test_a_batch_counts_once_it_is_handed_out_and_evaluation_always_starts_over():
    loader, evaluation = (create_dataloader(CursorStream(range(8)), mode, 2) for mode in ("train", "eval"))
    assert flat(islice(evaluation, 3)) == flat(islice(evaluation, 3)) == list(range(6))
    assert [next(iter(loader)).tolist() for _ in range(3)] == [[0, 1], [2, 3], [4, 5]]
    assert flat(loader) == [6, 7]


@pytest.mark.parametrize("num_workers", [0, 1])
def test_batches_are_as_those_of_a_list(num_workers):
    samples = [{"x": np.float32([index]), "text": f"t{index}", "pair": (index, 0.5)} for index in range(3)]
    found = [
        list(create_dataloader(data, "eval", 2, trans_fn=dict, num_workers=num_workers))
        for data in (samples, Stream(samples))
    ]
    assert str(found[0]) == str(found[1])


class Failing(Stream):
    def __iter__(self):
        yield from range(6)
        self.samples()

    def __getitem__(self, index):
        return index if index < 6 else self.samples()


class FailingList(Failing):
    def __len__(self):
        return 9


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("kind", [Failing, FailingList])
def test_sys_exit_in_a_dataset_reaches_the_loop(kind, num_workers):
    with pytest.raises(SystemExit, match="3"):
        list(create_dataloader(kind(lambda: sys.exit(3)), "eval", 2, num_workers=num_workers))


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: list(create_dataloader(Stream([]))), "gave 0 samples"),
        (lambda: list(create_dataloader(Stream([lambda: 0]), num_workers=1)), "pickle|local object"),
        (lambda: create_dataloader(Stream([1]), weights=[1]), "need a dataset with indices"),
        (lambda: create_dataloader({1, 2}), "same order"),
        (lambda: len(create_dataloader(Stream([1]))), "no length"),
        (lambda: gather_predictions([1], create_dataloader(Stream([1]), "eval")), "indices"),
        (lambda: create_dataloader([1]).set_state_dict(create_dataloader(Stream([1])).state_dict()), "in a stream"),
        (lambda: create_dataloader(paddle.io.WeightedRandomSampler(np.ones(2), 4)), "weights="),
        (lambda: create_dataloader([1, 2], weights=[1]), "one number for each"),
        (lambda: create_dataloader([1, 2], weights=[0, 0]), "all 0"),
        (lambda: create_dataloader([1, 2], weights=[1, -1]), "not negative"),
        (lambda: create_dataloader([1, 2], "eval", weights=[1, 1]), "mode 'train'"),
    ],
)
def test_refusals(attempt, message):
    with pytest.raises(Exception, match=message):
        attempt()


def test_weights_draw_in_proportion_and_anew_in_each_epoch():
    weights = np.tile([0, 1, 2, 5], 10_000)
    sampler = ShardedBatchSampler(weights, 40_000, shuffle=True, weights=weights, seed=3)
    (first,), (second,) = list(sampler), list(sampler)
    shares = np.bincount(np.array(first) % 4, minlength=4) / len(first)
    assert len(first) == 40_000 and shares[0] == 0 and shares == pytest.approx([0, 1 / 8, 2 / 8, 5 / 8], abs=0.01)
    assert np.mean(np.array(first) == second) < 0.001 and abs(np.corrcoef(first[1:], first[:-1])[0, 1]) < 0.02


def test_weights_are_sharded_and_go_on_under_any_rank_count():
    def loader(rank=0, count=1, weights=range(24)):
        return on_rank(rank, count, list(range(24)), "train", 2, weights=list(weights))

    seen = [flat(islice(original := loader(rank, 2), 3)) for rank in range(2)]
    rest = [loader(rank, 3) for rank in range(3)]
    for resumed in rest:
        resumed.set_state_dict(original.state_dict())
    assert sorted(sample for share in (*seen, *map(flat, rest)) for sample in share) == sorted(flat(loader()))
    with pytest.raises(ValueError, match="`weights`"):
        loader(weights=[1] * 24).set_state_dict(original.state_dict())


@pytest.mark.nlp
def test_a_hugging_face_stream_that_was_looked_at_resumes_and_is_not_changed(write):
    import datasets

    file = write("".join(json.dumps({"index": index}) + "\n" for index in range(30)), "rows.jsonl")
    stream = datasets.load_dataset("json", data_files=str(file), split="train", streaming=True).skip(2).take(20)
    next(iter(stream))
    first, second = (create_dataloader(stream, "train", 3, trans_fn=lambda row: row["index"], seed=0) for _ in range(2))
    seen = flat(islice(first, 3))
    second.set_state_dict(first.state_dict())
    assert seen + flat(second) == flat(second) == list(range(2, 22))
    assert next(iter(stream)) == {"index": 2}


def test_one_batch_with_an_update_is_no_peek():
    loader, model = create_dataloader(CursorStream(range(6)), "train", 2), paddle.nn.Linear(1, 1)
    for _ in loader:
        apply_update(paddle.optimizer.SGD(0.1, model.parameters()))
        break
    assert flat(loader) == [2, 3, 4, 5]


class Drawing(CursorStream):
    """It draws an order when it opens, and each sample's noise when it gives that."""

    def __init__(self, order, noise):
        super().__init__(range(12))
        self.order, self.noise = order, noise

    def __iter__(self):
        order = self.order(12)
        for index in super().__iter__():
            yield int(order[index]) + self.noise()


@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize("kind", [(np.random.permutation, int), (paddle.randperm, int), (range, random.random)])
def test_a_stream_that_draws_resumes_with_the_same_draws(kind, batch_size):
    loader = create_dataloader(Drawing(*kind), "train", batch_size, seed=0)
    whole, states = [], {}
    for batch in loader:
        whole += batch.tolist()
        states[len(whole)] = loader.state_dict()
    for seen in (batch_size, 6):
        resumed = create_dataloader(Drawing(*kind), "train", batch_size, seed=0)
        resumed.set_state_dict(states[seen])
        assert flat(resumed) == whole[seen:]


@pytest.mark.nlp
def test_a_resume_loses_nothing_from_a_shuffle_buffer():
    import datasets

    stream = datasets.Dataset.from_dict({"id": range(40)}).to_iterable_dataset().shuffle(seed=0).map(dict)
    first, second = (create_dataloader(stream, "train", 4, seed=0, trans_fn=lambda row: row["id"]) for _ in range(2))
    seen = flat(islice(batches := iter(first), 3))
    second.set_state_dict(first.state_dict())
    with pytest.warns(UserWarning, match="has a shuffle buffer"):
        rest = flat(second)
    assert rest == flat(batches) and sorted(seen + rest) == list(range(40))
