"""What only a pipeline has: stages that see one section, tied weights, and virtual stages."""

import os
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import LayerDesc, PipelineLayer, SharedLayerDesc

import paddle_lr
from paddle_lr.paddle_internals.fleet import data_rank_and_count

from ..manual.pages import FRAGMENT, README, blocks_of
from ..ranks import on_ranks
from .features import CLIP, SECTIONS
from .test_checkpoints import error_of
from .test_modes import needs_paddle_3
from .training import BATCH, INPUTS, START, TARGETS, UPDATES, Training, connect, distance, network, started

pytestmark = needs_paddle_3
SGD = {"name": "SGD", "learning_rate": 1.0, "grad_clip": CLIP}
LAYER_DECAY = SECTIONS["Layer decay, `types`"]
TIED = np.linspace(-1, 1, 36, dtype="float32").reshape(6, 6)


def built(model, section):
    return paddle_lr.from_config({"max_steps": UPDATES, "OPTIMIZER": section}, model)[0]


def tied_step():
    tied = SharedLayerDesc("tied", nn.Linear, None, "weight", 6, 6, bias_attr=False)
    model = PipelineLayer([tied, LayerDesc(nn.Tanh), LayerDesc(nn.Tanh), tied], num_stages=2, loss_fn=nn.MSELoss())
    (weight,) = model.parameters()
    weight.set_value(TIED)
    optimizer = fleet.distributed_optimizer(built(model, SGD))
    fleet.distributed_model(model).train_batch([paddle.to_tensor(INPUTS[0]), paddle.zeros([BATCH, 6])], optimizer)
    return weight.numpy()


def try_stages(folder):
    connect("pp")
    found = {"tied": tied_step()}
    found["typo"] = error_of(lambda: built(network(["pp"]), SGD | {"groups": {"last": {"params": "5.wieght"}}}))
    virtual = network(["pp"], num_virtual_pipeline_stages=2, seg_method="layer:Block")
    found["virtual"] = str(paddle_lr.describe(optimizer := built(virtual, LAYER_DECAY)))
    paddle_lr.load_checkpoint(f"{folder}/start", model=virtual, optimizer=optimizer)
    paddle_lr.save_checkpoint(found.setdefault("path", f"{folder}/virtual"), model=virtual, optimizer=optimizer)
    found["surplus"] = error_of(lambda: Training(SGD, "pp").load(f"{folder}/longer"))
    return found


def on_two_stages(folder):
    Training(LAYER_DECAY).save(f"{folder}/start")
    longer = nn.Sequential(*network(), nn.Linear(4, 4))
    paddle_lr.save_checkpoint(f"{folder}/longer", model=longer, optimizer=built(longer, SGD))
    return on_ranks(2, try_stages, folder)


def test_a_tied_weight_counts_once_in_the_clip(job):
    weight = paddle.to_tensor(TIED, stop_gradient=False)
    ((paddle.to_tensor(INPUTS[0]) @ weight).tanh().tanh() @ weight).square().mean().backward()
    expected = TIED - CLIP["value"] * weight.grad.numpy() / np.linalg.norm(weight.grad.numpy())
    for found in job(on_two_stages):
        np.testing.assert_allclose(found["tied"], expected, atol=1e-6)


def test_errors_are_those_of_the_whole_model_on_every_stage(job):
    for found in job(on_two_stages):
        assert "matches no parameter" in found["typo"] and "'5.weight'" in found["typo"]
        assert "has a surplus ['6.bias', '6.weight']" in found["surplus"]


@pytest.mark.parametrize("rank", [0, 1])
def test_virtual_stages_have_the_names_of_the_whole_model(job, rank):
    found, alone = job(on_two_stages)[rank], Training(LAYER_DECAY, scale=0)
    assert found["virtual"] == str(paddle_lr.describe(alone.optimizer))
    assert all(np.array_equal(array, START[name]) for name, array in alone.load(found["path"]).weights().items())


def with_a_shared_layer(topology=None):
    """Only the weight is tied. The wide layer moves the places at which the last stage's buffer is cut."""
    shared = SharedLayerDesc("tied", nn.Linear, None, "weight", 6, 6)
    layers = [shared, LayerDesc(nn.Linear, 6, 60), LayerDesc(nn.Linear, 60, 6), shared]
    if topology:
        model = PipelineLayer(layers, topology=topology, loss_fn=nn.MSELoss())
    else:  # The same names, in one process.
        middle = {str(index): layers[index].build_layer() for index in (1, 2)}
        model = nn.LayerDict({"shared_layers": nn.LayerDict({"tied": shared.build_layer()}), **middle})
    for parameter in model.parameters():
        parameter.set_value(np.random.default_rng(1).normal(0, 0.3, parameter.shape).astype("float32"))
    return model, built(model, SGD | {"name": "Momentum"})


def resume_a_shared_layer(folder, mode):
    connect(mode)
    (rank, count), endings = data_rank_and_count(), []
    for resumes in (False, True):
        model, optimizer = with_a_shared_layer(fleet.get_hybrid_communicate_group().topology())
        parts = {"model": fleet.distributed_model(model), "optimizer": fleet.distributed_optimizer(optimizer)}
        for step in range(2 * resumes, 4):
            if step == 2:
                (paddle_lr.load_checkpoint if resumes else paddle_lr.save_checkpoint)(f"{folder}/{mode}", **parts)
            inputs = paddle.to_tensor(INPUTS[step][rank::count])
            parts["model"].train_batch([inputs, paddle.ones_like(inputs)], parts["optimizer"])
        endings.append({name: tensor.numpy() for name, tensor in model.named_parameters()})
    return endings


def load_a_shared_layer(folder):
    connect("pp")
    model, optimizer = with_a_shared_layer(fleet.get_hybrid_communicate_group().topology())
    paddle_lr.load_checkpoint(f"{folder}/one", model=model, optimizer=optimizer)
    return model.shared_layers["tied"].bias.tolist()


def share_a_layer(folder):
    found = [on_ranks(count, resume_a_shared_layer, folder, mode) for mode, count in (("pp", 2), ("v2+pp", 4))]
    model, optimizer = with_a_shared_layer()
    with pytest.warns(UserWarning, match=r"each had their own \['shared_layers.tied.bias'\]"):
        paddle_lr.load_checkpoint(f"{folder}/v2+pp", model=model, optimizer=optimizer)
    paddle_lr.save_checkpoint(f"{folder}/one", model=model, optimizer=optimizer)
    return *found, model.shared_layers["tied"].bias.tolist(), on_ranks(2, load_a_shared_layer, folder)


def test_a_shared_layer_trains_alike_under_sharding_and_each_stage_keeps_its_bias(job):
    plain, sharded, bias, loaded = job(share_a_layer)
    assert loaded == [bias, bias]
    assert (plain[0][0]["shared_layers.tied.bias"] != plain[1][0]["shared_layers.tied.bias"]).any()
    for whole, resumed in (*plain, *sharded):
        expected = next(weights for weights, _ in plain if weights.keys() == whole.keys())
        assert distance(resumed, whole) == 0 and distance(whole, expected) < 2e-5


def follow_the_manual(folder):
    """Twice, so that the second time resumes a finished run."""
    os.chdir(folder)
    connect("pp")
    found = []
    for scale in (1, 0):
        loader = paddle_lr.create_dataloader(list(zip(INPUTS[0], TARGETS[0])), "train", BATCH, seed=0)
        exec(blocks_of(FRAGMENT, "python")[0].code, names := {"model": started(["pp"], scale), "loader": loader})
        found.append([tensor.tolist() for tensor in names["model"].parameters()])
    return found, [tensor.tolist() for tensor in started(["pp"]).parameters()]


def manual_on_two_ranks(folder):
    Path(folder, "config.yaml").write_text(blocks_of(README, "yaml")[0].code)
    return on_ranks(2, follow_the_manual, folder)


def test_the_loop_of_the_manual_trains_and_resumes(job):
    for (trained, resumed), start in job(manual_on_two_ranks):
        assert trained == resumed != start
