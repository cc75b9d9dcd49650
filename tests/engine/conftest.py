import pytest


@pytest.fixture(scope="module", params=["cpu", "gpu"])
def device(request):
    import paddle

    if request.param == "gpu" and not (paddle.is_compiled_with_cuda() and paddle.device.cuda.device_count()):
        pytest.skip("Paddle sees no GPU")
    before = paddle.get_device()
    paddle.set_device(request.param)
    yield request.param
    paddle.set_device(before)


@pytest.fixture(scope="module", params=[False, True], ids=["default", "fused"])
def fused(request, device):
    if request.param:
        pytest.importorskip("cupy" if device == "gpu" else "numba")
    return request.param
