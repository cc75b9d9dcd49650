import copy
from types import SimpleNamespace

import numpy as np
import paddle
import pytest

from paddle_lr import create_dataloader, set_seed


def order(loader):
    return [sample for batch in loader for sample in batch.numpy().ravel().tolist()]


class Squares(paddle.io.Dataset):
    def __len__(self):
        return 5

    def __getitem__(self, index):
        return index**2


@pytest.mark.parametrize("num_workers", [0, 2])
def test_training_reshuffles_each_epoch_by_the_seed(num_workers):
    loader = create_dataloader(list(range(21)), "train", 4, seed=3, num_workers=num_workers)
    first, second = order(loader), order(loader)
    assert sorted(first) == sorted(second) == list(range(21)) != first != second
    assert len(loader) == 6
    assert order(create_dataloader(list(range(21)), "Train", 4, seed=3)) == first
    assert order(create_dataloader(list(range(21)), "train", 4, seed=4)) != first
    loader.batch_sampler.set_epoch(1)
    assert order(loader) == second


def test_without_a_seed_the_order_follows_set_seed():
    def first_epoch(seed):
        set_seed(seed)
        return order(create_dataloader(list(range(21))))

    assert first_epoch(1) == first_epoch(1) != first_epoch(2)


@pytest.mark.parametrize("batch_size", [4, 8])
def test_a_peek_changes_nothing(batch_size):
    peeked, fresh = (create_dataloader(list(range(8)), "train", batch_size, seed=0) for _ in range(2))
    next(iter(peeked))
    assert order(peeked) == order(fresh) != order(peeked)


@pytest.mark.parametrize("mode", ["eval", "test", "dev"])
def test_other_modes_give_every_sample_in_order(mode):
    loader = create_dataloader(Squares(), mode, 2, trans_fn=lambda square: square + 1)
    assert order(loader) == order(loader) == [1, 2, 5, 10, 17]


def test_the_transform_is_lazy_and_cannot_change_the_dataset():
    dataset, calls = [{"ids": [index]} for index in range(3)], []
    before = copy.deepcopy(dataset)

    def in_place(sample):
        calls.append(sample)
        sample["ids"].append(9)
        return {"ids": np.array(sample["ids"])}

    loader = create_dataloader(dataset, "eval", 3, trans_fn=in_place)
    assert not calls
    assert [batch["ids"].numpy().tolist() for _ in range(2) for batch in loader] == [[[0, 9], [1, 9], [2, 9]]] * 2
    assert dataset == before


@pytest.mark.parametrize("num_workers", [0, 1])
def test_batches_without_arrays_are_not_lost(num_workers):
    assert list(create_dataloader(["a", "b", "c"], "eval", 2, "+".join, num_workers=num_workers)) == ["a+b", "c"]


class BadRowError(ValueError):
    def __init__(self, file, row):
        super().__init__(f"row {row} of {file}")
        self.row = row


@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize("error", [KeyError("label"), FileNotFoundError(2, "No file", "a.jpg"), BadRowError("a", 7)])
def test_an_error_in_the_transform_reaches_the_loop_as_itself(error, num_workers):
    def fail(_):
        raise error

    with pytest.raises(type(error)) as caught:
        list(create_dataloader([1], trans_fn=fail, num_workers=num_workers))
    assert (str(caught.value), vars(caught.value)) == (str(error), vars(error))
    assert not num_workers or "in fail" in str(caught.value.__cause__)


def test_an_error_that_cannot_be_pickled_keeps_its_text():
    def fail(_):
        raise type("LocalError", (Exception,), {})("bad sample")

    with pytest.raises(RuntimeError, match="LocalError: bad sample"):
        list(create_dataloader([1], trans_fn=fail, num_workers=1))


def test_an_error_with_an_address_in_its_text_keeps_its_class():
    with pytest.raises(KeyError):
        list(create_dataloader([1], trans_fn=lambda _: {}[object()], num_workers=1))


@pytest.mark.parametrize("item", [(x for x in ()), SimpleNamespace(a=np.array([lambda: 1])), np.array(["text"])])
def test_a_batch_that_cannot_be_sent_is_an_error(item):
    with pytest.raises(TypeError, match="a batch cannot be sent from a worker"):
        list(create_dataloader([1], "eval", 1, lambda _: {"item": item}, num_workers=1))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(([],), "empty"), (([1], "train", 0), "batch_size"), ((iter([1]),), "map-style"), (([1], 8), "mode")],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        create_dataloader(*arguments)


def test_model_fit_takes_the_loader():
    network = paddle.nn.Linear(1, 1)
    model = paddle.Model(network)
    model.prepare(paddle.optimizer.SGD(0.3, network.parameters()), paddle.nn.MSELoss())
    samples = [(np.float32([x]), np.float32([2 * x])) for x in np.linspace(-1, 1, 8)]
    model.fit(create_dataloader(samples, "train", 4, seed=0), epochs=30, verbose=0)
    assert network.weight.item() == pytest.approx(2, abs=0.01)


@pytest.mark.nlp
def test_a_map_dataset_keeps_its_own_transforms_only():
    from paddlenlp.datasets import MapDataset

    dataset = MapDataset([1, 2, 3]).map(lambda value: value * 10)
    assert order(create_dataloader(dataset, "eval", 2, trans_fn=lambda value: value + 1)) == [11, 21, 31]
    assert [dataset[index] for index in range(3)] == [10, 20, 30]
