import paddle
import pytest

from paddle_lr import multi_lars


def test_rates_zero_norms_and_tiny_norms(device):
    inputs = ([0.1] * 4, [4, 0, 4, 1], [9, 9, 0, 1e-30], [0.5, 0.5, 0.5, 0])
    rates = multi_lars(*(paddle.to_tensor(values, "float32") for values in inputs), eta=0.01, eps=0, rescale_grad=2)
    assert rates.numpy() == pytest.approx([0.1 * 0.01 * 2 / 7, 0.1, 0.1, 5e11], rel=1e-5)
    assert device in str(rates.place)


def test_float64_stays_exact():
    one = paddle.ones([1], "float64")
    assert multi_lars(one, one, one, one, eta=0.1, eps=0.3).item() == pytest.approx(0.1 / 2.3, rel=1e-15)


@pytest.mark.parametrize("shape", [[1], [3], [2, 1]])
def test_shapes_that_disagree_are_not_broadcast(shape):
    two = paddle.ones([2])
    with pytest.raises(ValueError, match="wds has the shape"):
        multi_lars(two, two, two, paddle.ones(shape), eta=0.1, eps=0)
