import pytest

from ..devices import DEVICES, on, skip_if_second


@pytest.fixture(scope="module", params=["cpu", "gpu"])
def device(request):
    """The devices that have fused kernels."""
    if request.param not in DEVICES:
        pytest.skip("Paddle sees no GPU")
    with on(request.param):
        yield request.param


@pytest.fixture(scope="module", params=[False, True], ids=["default", "fused"])
def fused(request, device):
    if request.param:
        skip_if_second("fused kernels")
        pytest.importorskip("cupy" if device == "gpu" else "numba")
    return request.param
