"""What goes wrong only on a device other than the CPU."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import paddle
import pytest
from paddle import nn

import paddle_lr
from paddle_lr.integrations.loaded_state import hand_over
from paddle_lr.optim.members.paddle_hooks import missing_hook
from paddle_lr.optim.state import by_parameter
from paddle_lr.optim.updater import stage_state
from paddle_lr.paddle_internals.dtypes import as_array

from .devices import enabled_scaler
from .run.small import config, finished, loss_of, started

pytestmark = pytest.mark.usefixtures("device")
OPTIMIZERS = ["SGD", "Momentum", "Adam", "AdamW", "Lamb", "Adagrad", "LARS", "Lion", "Muon", "ScheduleFreeAdamW"]


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("is_scaled", [False, True])
def test_a_run_with_dropout_and_an_average_resumes_exactly(tmp_path, name, is_scaled):
    def train(seed, stop=None, **options):
        paddle_lr.set_seed(seed)
        model = nn.Sequential(nn.Linear(2, 8), nn.Dropout(0.5), nn.Linear(8, 8), nn.Linear(8, 1))
        section = config(name=name, learning_rate=0.01, ema={}, grad_clip=1.0)
        run, _ = started(section, model, scaler=enabled_scaler() if is_scaled else None, **options)
        for batch in run:
            run.backward(loss_of(model, batch))
            if run.step == stop:
                run.stop()
        with run.evaluating():
            return finished([], model)

    assert train(0, 4, output_dir=tmp_path) != train(1, output_dir=tmp_path) == train(0)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_reading_a_view_copies_only_the_view(dtype):
    buffer = paddle.arange(2**16, dtype="float32").astype(dtype)
    array = as_array(buffer._slice(3, 7))
    expected = buffer.numpy()[3:7].tolist()
    paddle.assign(paddle.zeros_like(buffer), buffer)
    assert array.tolist() == expected
    holder = getattr(array.base, "_tensor", array.base)
    if hasattr(holder, "_holder_size"):
        assert holder._holder_size() <= 4096


class Noise(paddle.io.IterableDataset):
    def __iter__(self):
        return (paddle.rand([1]) for _ in range(4))


def test_a_stream_draws_on_the_cpu_and_its_batches_arrive_on_the_device():
    are_on_cpu = []
    loader = paddle_lr.create_dataloader(
        Noise(), "train", 2, trans_fn=lambda x: are_on_cpu.append(x.place.is_cpu_place()) or x
    )
    assert [str(batch.place) for batch in loader] == [str(paddle.zeros([1]).place)] * 2
    assert are_on_cpu == [True] * 4


def test_a_thread_that_reads_a_stream_leaves_the_current_device(device):
    class Devices(paddle.io.IterableDataset):
        def __iter__(self):
            yield paddle.get_device()

    with ThreadPoolExecutor(1) as pool:
        ((seen,),) = pool.submit(list, iter(paddle_lr.create_dataloader(Devices(), "eval", batchify_fn=list))).result()
    assert seen.startswith(device)


def test_the_probe_follows_the_dtype_of_paddles_rate():
    seen = []

    class Wide(paddle.optimizer.SGD):
        takes_groups = True

        def __init__(self, **options):
            super().__init__(**options)
            self._dtype = paddle.float64

        def _append_optimize_op(self, block, pair):
            seen.append(self._create_param_lr(pair).dtype)

    assert missing_hook(Wide, {}) is None and seen == [paddle.float64]


@pytest.mark.parametrize("name", ["AdamW", "Lion"])
def test_a_trainers_loaded_state_is_freed_as_the_optimizer_takes_it(name):
    run, model = started(config(name=name, ema={}))
    finished(run, model)
    state = {key: value.clone() for key, value in run.optimizer.state_dict().items() if paddle.is_tensor(value)}
    expected = sorted(str(value.tolist()) for value in state.values())
    hand_over(state)
    arrays = [weakref.ref(value._array) for value in state.values() if not paddle.is_tensor(value)]
    optimizer, _ = paddle_lr.from_config(config(name=name, ema={}), model, 6)
    named = dict(model.named_parameters())
    commit = stage_state(optimizer, named, by_parameter(state, {key: value.name for key, value in named.items()}))
    assert len(arrays) >= 2 and all(array() is not None for array in arrays)
    commit()
    assert all(array() is None for array in arrays)
    assert (
        sorted(str(value.tolist()) for value in optimizer.state_dict().values() if paddle.is_tensor(value)) == expected
    )


def test_an_unknown_sharding_optimizer_is_refused_by_its_name(tmp_path):
    run, model = started()
    wrapper = type("MuonShardingOptimizer", (), {})()
    wrapper._inner_opt = run.optimizer
    with pytest.raises(ValueError, match="how MuonShardingOptimizer divides"):
        paddle_lr.save_checkpoint(tmp_path, model=model, optimizer=wrapper)
    plain = type("ShardedTableSGD", (paddle.optimizer.SGD,), {})(0.1, parameters=model.parameters())
    paddle_lr.save_checkpoint(tmp_path, model=model, optimizer=plain)
