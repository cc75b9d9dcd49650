from collections import Counter
from itertools import chain, islice, permutations

import numpy as np
import paddle
import pytest
from hypothesis import given
from hypothesis import strategies as st

from paddle_lr import ShardedBatchSampler
from paddle_lr.data.order import Order

sizes, small = st.integers(1, 60), st.integers(1, 9)


def shards(size, batch_size, ranks, epoch=0, consumed=0, by_length=False, shuffle=True, **options):
    lengths = [index * 7 % 11 for index in range(size)] if by_length else None
    result = []
    for rank in range(ranks):
        sampler = ShardedBatchSampler(range(size), batch_size, ranks, rank, shuffle, lengths=lengths, **options)
        sampler.set_epoch(epoch, consumed)
        result.append(list(sampler))
        assert consumed or len(result[-1]) == len(sampler)
        assert (sampler.epoch, sampler.consumed_samples) == (epoch + 1, 0)
    return result


def samples(ranks):
    return [sample for batches in ranks for batch in batches for sample in batch]


@given(sizes, small, small, st.booleans())
def test_shards_are_disjoint_and_complete(size, batch_size, ranks, by_length):
    assert sorted(samples(shards(size, batch_size, ranks, by_length=by_length, pad=False))) == list(range(size))
    padded = shards(size, batch_size, ranks, by_length=by_length)
    assert set(samples(padded)) == set(range(size))
    assert {len(samples([batches])) for batches in padded} == {-(-size // ranks)}
    assert len({tuple(map(len, batches)) for batches in padded}) == 1


@given(sizes, small, small, small, small, st.integers(0, 5), st.booleans())
def test_an_epoch_goes_on_with_other_ranks_and_batches(size, batch, ranks, new_batch, new_ranks, steps, by_length):
    steps = min(steps, size // (batch * ranks))
    seen = samples(batches[:steps] for batches in shards(size, batch, ranks, 3, by_length=by_length))
    rest = samples(shards(size, new_batch, new_ranks, 3, len(seen), by_length, pad=False))
    assert sorted(seen + rest) == list(range(size))


@given(sizes, small, small, st.integers(0, 5), st.booleans())
def test_a_resumed_epoch_has_the_same_batches(size, batch_size, ranks, steps, by_length):
    whole = shards(size, batch_size, ranks, 2, by_length=by_length)
    steps = min(steps, len(whole[0]))
    assert shards(size, batch_size, ranks, 2, steps * batch_size * ranks, by_length) == [
        shard[steps:] for shard in whole
    ]


@pytest.mark.parametrize("drop_last", [False, True])
def test_without_shuffling_the_first_epoch_is_paddles(drop_last):
    theirs = [list(paddle.io.DistributedBatchSampler(range(23), 3, 3, rank, False, drop_last)) for rank in range(3)]
    assert shards(23, 3, 3, shuffle=False, drop_last=drop_last) == theirs


@pytest.mark.parametrize("shuffle", [False, True])
def test_the_repeats_change_with_the_epoch(shuffle):
    repeats = {Counter(samples(shards(101, 4, 2, epoch, shuffle=shuffle))).most_common(1)[0][0] for epoch in range(4)}
    assert len(repeats) == 4


def test_the_epoch_advances_with_its_last_batch_and_not_with_a_peek():
    sampler = ShardedBatchSampler(range(6), 2, shuffle=True, seed=5)
    assert next(iter(sampler)) == next(iter(sampler))
    assert [sampler.epoch for _ in sampler] == [0, 0, 1]
    assert list(sampler) == shards(6, 2, 1, epoch=1, seed=5)[0] != shards(6, 2, 1, epoch=1, seed=6)[0]


def test_a_position_holds_until_its_epoch_is_finished():
    sampler = ShardedBatchSampler(range(6), 2)
    sampler.set_epoch(4, consumed_samples=4)
    next(iter(sampler))
    sampler.set_epoch(4)
    assert (len(sampler), list(sampler)) == (3, [[4, 5]])
    sampler.set_epoch(4)
    assert len(list(sampler)) == 3


@pytest.mark.parametrize("size", [2**16 + 1, 2**17, 200_003])
def test_large_orders_are_permutations(size):
    assert np.array_equal(np.sort(samples(shards(size, 512, 3, pad=False))), np.arange(size))


def test_a_trillion_samples_need_no_list():
    sampler = ShardedBatchSampler(range(10**12), 4, 8, 3, shuffle=True)
    sampler.set_epoch(1, 10**11)
    assert len(set(chain(*islice(sampler, 50)))) == 200


def test_the_order_is_that_of_saved_positions():
    assert Order(10, 7, 2).take(np.arange(4)).tolist() == [3, 5, 8, 2]
    assert Order(10**8, 7, 2).take(np.arange(3)).tolist() == [74131700, 62790026, 21312506]
    assert Order(10, 7, 1, np.arange(10)).take(np.arange(10)).tolist() == [9, 8, 7, 3, 1, 4, 5, 6, 2, 0]


def is_uniform(counts):
    """Chi-square, within four standard deviations of its mean."""
    counts, freedom = np.array(counts), len(counts) - 1
    return abs(((counts - counts.mean()) ** 2 / counts.mean()).sum() - freedom) < 4 * (2 * freedom) ** 0.5


@pytest.mark.parametrize("size", [2, 3, 5])
def test_every_order_of_a_few_samples_is_as_likely(size):
    counts = Counter(tuple(Order(size, 1, epoch).take(np.arange(size))) for epoch in range(3000))
    assert is_uniform([counts[order] for order in permutations(range(size))])


@pytest.mark.parametrize("size", [70_000, 10**8])
def test_positions_and_neighbours_are_independent_in_large_orders(size):
    order = Order(size, 1, 0).take(np.arange(60_000))
    positions = np.arange(len(order))
    for first, second in ((order[1:] % 16, order[:-1] * 16 // size), (positions % 16, order % 16)):
        assert is_uniform(np.bincount(first * 16 + second))
    firsts = [Order(size, seed, 0).take(np.arange(2)) * 6 // size for seed in range(1000)]
    assert is_uniform(np.bincount(np.array(firsts) @ [6, 1]))


@pytest.mark.parametrize(("batch_size", "ranks"), [(16, 1), (24, 4)])
def test_lengths_cut_the_padding_and_still_reshuffle(batch_size, ranks):
    lengths = np.random.RandomState(0).randint(1, 50, 1000)

    def epoch_of(sampler):
        batches = list(sampler)
        return batches, sum((lengths[batch].max() - lengths[batch]).sum() for batch in batches)

    plain, grouped = (
        ShardedBatchSampler(lengths, batch_size, ranks, 0, True, lengths=given) for given in (None, lengths)
    )
    (first, padding), (second, _) = epoch_of(grouped), epoch_of(grouped)
    assert padding < epoch_of(plain)[1] / 5
    assert not set(map(frozenset, first)) & set(map(frozenset, second))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_replicas": 8, "rank": 0, "drop_last": True}, "make no batch"),
        ({"num_replicas": 2, "rank": 2}, "rank must be below"),
        ({"lengths": [1, 2]}, "one number for each of the 3"),
        ({"lengths": [1, 2, np.nan]}, "finite"),
        ({"seed": -1}, "seed"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(ValueError, match=message):
        ShardedBatchSampler(range(3), 2, **options)


def test_a_position_past_the_epoch_is_refused():
    with pytest.raises(ValueError, match="within one epoch"):
        ShardedBatchSampler(range(3), 2).set_epoch(1, 5)
