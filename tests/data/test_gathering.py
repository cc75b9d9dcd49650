import numpy as np
import paddle
import pytest

from paddle_lr import create_dataloader, gather_predictions


@pytest.mark.parametrize("kind", [list, np.array, paddle.to_tensor])
def test_results_return_to_the_order_of_the_data(kind):
    loader = create_dataloader(list(range(9)), "eval", 2, lengths=range(9, 0, -1))
    seen = [sample for batch in loader for sample in batch.tolist()]
    gathered = gather_predictions({"seen": kind(seen)}, loader)["seen"]
    assert seen != np.array(gathered).tolist() == list(range(9))
    assert type(gathered) is type(kind(seen))


@pytest.mark.parametrize(
    ("mode", "options", "count", "message"),
    [
        ("eval", {}, 3, "3 results for the 5 samples"),
        ("train", {}, 5, "eval"),
        ("eval", {"drop_last": True}, 4, "4 of"),
    ],
)
def test_mistakes(mode, options, count, message):
    with pytest.raises(ValueError, match=message):
        gather_predictions([0] * count, create_dataloader(list(range(5)), mode, 2, **options))
