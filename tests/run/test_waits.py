"""How often an update waits for the device and talks to the other ranks, and when its gradients leave."""

import contextlib
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import nn
from paddle.distributed.fleet.utils import recompute

import paddle_lr
from paddle_lr.paddle_internals import votes

from ..devices import enabled_scaler
from .small import values_of

WIDTH = 256  # A layer fills a bucket.
CLIP = {"name": "ClipGradByGlobalNorm", "value": 0.1}
SECTIONS = {
    "Paddle's": {"name": "AdamW", "epsilon": 0.01, "grad_clip": CLIP},
    "fused": {"name": "Momentum", "fused": True, "grad_clip": CLIP, "ema": {}},
    "fused, by norm": {"name": "Lamb", "fused": True, "grad_clip": {"name": "ClipGradByNorm", "value": 0.1}},
    "default LARS": {"name": "LARS"},
}
# Paddle's `item`, `tolist`, `float` and `bool` end in one of these.
READS = ("numpy", "_getitem_from_offset")


@contextlib.contextmanager
def recorded():
    """List each read of a tensor and each all-reduce. A vote is one event: on a GPU it has a stream of its own."""
    events = []

    def noting(event, function):
        def call(*args, **kwargs):
            events.append(event(*args))
            first = len(events)
            result = function(*args, **kwargs)
            del events[first:]
            return result

        return call

    with contextlib.ExitStack() as stack:
        for name in READS:
            stack.enter_context(
                mock.patch.object(paddle.Tensor, name, noting(lambda *_: "read", getattr(paddle.Tensor, name)))
            )
        size_of = noting(lambda tensor: "small" if tensor.shape[0] < WIDTH else "bucket", dist.all_reduce)
        stack.enter_context(mock.patch.object(dist, "all_reduce", size_of))
        stack.enter_context(mock.patch.object(votes, "highest", noting(lambda _: "vote", votes.highest)))
        yield events


def network(*more, layers=4):
    paddle.seed(0)
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(layers)), *more)


def started(model, section, batch_size=2, **options):
    model = paddle.DataParallel(model) if dist.get_world_size() > 1 else model
    samples = np.random.default_rng(0).normal(size=(48, WIDTH)).astype("float32")
    loader = paddle_lr.create_dataloader(samples, "eval", batch_size)
    config = {"max_steps": 4, "OPTIMIZER": {"learning_rate": 0.1, **section}}
    return paddle_lr.Run(config, model, loader, progress=False, **options)


def events_of_an_update(name, scales):
    model = network(nn.BatchNorm1D(WIDTH))
    run = started(model, SECTIONS[name], accumulate=3, scaler=enabled_scaler() if scales else None)
    with recorded() as events:
        for index, batch in enumerate(run):
            if index == 6:
                events.clear()
            if index == 9:
                return list(events)
            run.backward(model(batch).square().mean(), count=1 + index)


@pytest.mark.parametrize("scales", [False, True])
@pytest.mark.parametrize("name", SECTIONS)
def test_an_update_reads_the_device_once(name, scales):
    pytest.importorskip("numba")
    assert events_of_an_update(name, scales) == ["read", "vote"]


def test_each_way_to_read_is_counted():
    with recorded() as events:
        for way in (float, bool, np.array, paddle.Tensor.item, paddle.Tensor.numpy):
            way(paddle.ones([]))
    assert events == ["read"] * 5


def sent_during_the_pass():
    """The events up to the first layer's gradient, and whether the last layer has given its gradient away by then."""
    model, found = network(), []
    run = started(model, {"name": "SGD"})
    with recorded() as events:
        model[0].weight.register_hook(lambda _: found.append((list(events), model[3].weight.grad is None)))
        for batch in run:
            events.clear()
            run.backward(model(batch).square().mean())
    return found[-1]


class Irregular(nn.Layer):
    """Uses its layers as it is told. The last one is never used."""

    def __init__(self):
        super().__init__()
        self.layers = network(layers=5)

    def forward(self, x, order):
        x = self.layers[0](x)
        for index in order:
            x = recompute(self.layers[index], x, preserve_rng_state=False).tanh()
        return x.square().mean()


# For each update, each rank's count and its layers. In the third, a layer gets more parts than ever before.
PASSES = [
    [(2, [1, 2, 3]), (5, [1, 2, 3])],
    [(0, []), (3, [1, 2, 3])],
    [(1, [3, 1, 2, 3]), (1, [1, 2, 3])],
    [(4, [1, 3]), (1, [2, 3, 3])],
]


def irregular(section):
    model, norms = Irregular(), []
    run = started(model, section)
    for passes, _ in zip(PASSES, run):
        count, order = passes[dist.get_rank()]
        run.backward(model(inputs_of(dist.get_rank()), order), count)
        norms.append(run.grad_norm)
    return norms, values_of(model), model.layers[4].weight.grad is None


def inputs_of(rank):
    return paddle.to_tensor(np.random.default_rng(rank).normal(size=(2, WIDTH)).astype("float32"))


def in_16_bits(accumulate, master_grad):
    model = nn.ParameterList([paddle.create_parameter([WIDTH, 2 * WIDTH], "float32") for _ in range(3)])
    for tensor in model:
        tensor.set_value(paddle.zeros(tensor.shape))
    model.to(dtype="float16")
    if master_grad:
        paddle.amp.decorate(model, level="O2", master_grad=True)
    run = started(model, {"name": "SGD", "learning_rate": 0.25, "multi_precision": True}, 1, accumulate=accumulate)
    for _ in run:
        with paddle.amp.auto_cast(level="O2", enable=master_grad):
            loss = sum(tensor.astype("float32").sum() for tensor in model) * (1 + 2 * dist.get_rank())
        run.backward(loss, count=3000 - 2000 * dist.get_rank())
    return {float(value) for tensor in model for value in np.unique(tensor.numpy())}


def with_an_idle_layer(fused):
    """Each layer is used in the first update. Then only the middle one is, so the last bucket is idle too."""
    model = network(layers=3)
    run = started(model, {"name": "Momentum", "weight_decay": 0.1, "fused": fused})
    for batch in run:
        run.backward((model[1] if run.step else model)(batch).square().mean())
    return values_of(model)


class Summed(paddle.autograd.PyLayer):
    @staticmethod
    def forward(_, x):
        return x * 1

    @staticmethod
    def backward(_, gradient):
        total = gradient * 1
        dist.all_reduce(total)
        return total


def with_a_collective_in_the_pass():
    """In the third update, one rank leaves out the layer whose bucket the other would send before that collective."""
    model = network()
    run = started(model, {"name": "SGD"})
    for batch in run:
        x = Summed.apply(model[:3](batch))
        run.backward((x if (run.step, dist.get_rank()) == (2, 1) else model[3](x)).square().mean())
    return values_of(model)


def try_all(_):
    dist.init_parallel_env()
    return {
        "events": [events_of_an_update(name, False) for name in ("Paddle's", "fused")],
        "idle": [with_an_idle_layer(fused) for fused in (False, True)],
        "collective": with_a_collective_in_the_pass(),
        "early": sent_during_the_pass(),
        "irregular": [irregular(SECTIONS[name]) for name in ("Paddle's", "fused")],
        "16 bits": [in_16_bits(1, False), in_16_bits(12, False), in_16_bits(2, True)],
    }


@pytest.fixture(scope="module")
def results(on_two_ranks):
    pytest.importorskip("numba")
    return on_two_ranks(try_all)


def test_on_two_ranks_there_is_one_small_collective_and_one_read(results):
    for result in results:
        for events in result["events"]:
            assert [event for event in events if event != "bucket"] == ["small", "read", "vote"]


def test_a_bucket_is_sent_before_the_backward_pass_ends_and_its_gradients_are_not_kept_twice(results):
    for result in results:
        events, is_taken = result["early"]
        assert events[0] == "small" and events.count("bucket") >= 2 and is_taken


@pytest.mark.parametrize(("index", "name"), list(enumerate(["Paddle's", "fused"])))
def test_uneven_counts_idle_ranks_and_layers_that_are_skipped_or_repeated(results, index, name):
    model, norms = Irregular(), []
    optimizer, _ = paddle_lr.from_config({"OPTIMIZER": {"learning_rate": 0.1, **SECTIONS[name]}}, model)
    for passes in PASSES:
        for rank, (count, order) in enumerate(passes):
            (model(inputs_of(rank), order) * count / sum(count for count, _ in passes)).backward()
        norms.append(np.sqrt(sum(np.sum(each.grad.numpy() ** 2) for each in model.layers[:4].parameters())))
        paddle_lr.apply_update(optimizer)
    first, second = (result["irregular"][index] for result in results)
    assert first == second and first[2]
    np.testing.assert_allclose(first[0], norms, rtol=1e-4)
    np.testing.assert_allclose(first[1], values_of(model), atol=1e-5)


def test_on_two_ranks_an_idle_layer_moves_as_under_paddles_class(results):
    np.testing.assert_allclose(*results[0]["idle"], atol=1e-6)


def test_no_bucket_crosses_a_collective_of_the_backward_pass(results):
    assert results[0]["collective"] == results[1]["collective"] != values_of(network())


def test_a_wrapper_of_step_may_remove_a_gradient():
    pytest.importorskip("numba")
    model = network(layers=2)
    run, before = started(model, {"name": "SGD", "fused": True}), values_of(model[1])
    step = run.optimizer.step
    run.optimizer.step = lambda: ([tensor.clear_gradient(False) for tensor in model[1].parameters()], step())
    for batch in run:
        run.backward(model(batch).square().mean())
    assert values_of(model[1]) == before and values_of(model[0]) != values_of(network()[0])


def test_16_bit_gradients_are_weighed_without_an_overflow(results):
    for result in results:
        for values in result["16 bits"]:
            assert list(values) == pytest.approx([-4 * 0.25 * 1.5], abs=2e-3)


@pytest.mark.parametrize("stop", [None, 2])
def test_a_fused_run_writes_no_zeros_but_an_idle_layer_moves_as_if_it_did(stop, tmp_path):
    pytest.importorskip("numba")

    def trained(fused, stop=None, **options):
        model, cleared = network(layers=3), []
        run = started(model, {"name": "Momentum", "weight_decay": 0.1, "fused": fused}, **options)
        for batch in run:
            run.backward(model[0 if run.step else 1](batch).square().mean())
            cleared.append(model[0].weight.grad is None)
            if run.step == stop:
                run.stop()
        return values_of(model), cleared, [layer.weight.grad is None for layer in model]

    if stop:
        trained(True, stop, output_dir=tmp_path)
    (ours, cleared, left), (paddles, _, paddles_left) = trained(True, output_dir=tmp_path), trained(False)
    np.testing.assert_allclose(ours, paddles, atol=1e-6)
    assert all(cleared) and left == paddles_left == [False, False, True]


def test_on_a_gpu_a_vote_keeps_to_a_stream_of_its_own(monkeypatch):
    """The stream is a mock, so this checks only the order of the calls."""
    calls = mock.MagicMock()
    ballot = paddle.zeros([1], "int32")
    monkeypatch.setattr(votes, "are_connected", lambda: True)
    monkeypatch.setattr(votes, "_ballot_and_stream", lambda _: (ballot, calls.stream))
    monkeypatch.setattr(paddle.device, "stream_guard", calls.guard)
    monkeypatch.setattr(dist, "all_reduce", calls.all_reduce)
    assert votes.highest(3) == 3
    names = [name for name, *_ in calls.mock_calls]
    assert names == ["guard", "guard().__enter__", "all_reduce", "guard().__exit__", "stream.synchronize"]
