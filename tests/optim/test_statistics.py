import copy

import numpy as np
import paddle
import pytest
from paddle import nn

from paddle_lr import ConfigError, apply_update

from .models import built, weights

BATCH = np.float32([[1, 2], [3, 7], [8, 3]])


def model_with(norm=nn.BatchNorm1D):
    return nn.Sequential(nn.Linear(2, 2), norm(2), nn.BatchNorm1D(2))


def changed(model, optimizer):
    before = weights(model)
    model.train()
    model(paddle.to_tensor(BATCH))[0].sum().backward()
    apply_update(optimizer)
    return {name for name, array in weights(model).items() if (array != before[name]).any()}


def frozen(selection=None, **keys):
    return {"norm": {**(selection or {"params": "1.*"}), "frozen": True, **keys}}


@pytest.mark.parametrize("norm", [nn.BatchNorm1D, nn.BatchNorm, nn.SyncBatchNorm])
@pytest.mark.parametrize("selection", [None, {"regex": r"1\.(weight|bias)"}])
def test_held_statistics_are_used_and_stay_through_train_and_a_copy(norm, selection):
    model = model_with(norm)
    model, optimizer = copy.deepcopy((model, built(model, groups=frozen(selection, freeze_statistics=True))))
    moved = changed(model, optimizer)
    assert {"0.weight", "2._mean"} <= moved and not any(name.startswith("1.") for name in moved)
    np.testing.assert_allclose(model[1](paddle.to_tensor(BATCH)).numpy(), BATCH, 1e-4)


def test_a_frozen_group_holds_its_statistics_unless_it_says_otherwise():
    model = model_with()
    assert "1._mean" not in changed(model, built(model, groups=frozen()))
    model = model_with()
    assert "1._mean" in changed(model, built(model, groups=frozen(freeze_statistics=False)))
    assert "1._mean" in changed(model, built(model, groups=frozen({"params": "1.bias"})))


def test_a_refused_section_leaves_the_model_as_it_was():
    model = model_with()
    with pytest.raises(ConfigError):
        built(model, name="Adam", beta1=1, groups=frozen(freeze_statistics=True))
    assert "1._mean" in changed(model, built(model))


@pytest.mark.parametrize("later", [{}, {"groups": frozen(freeze_statistics=False)}])
def test_a_later_section_releases_them(later):
    built(model := model_with(), groups=frozen(freeze_statistics=True))
    assert "1._mean" in changed(model, built(model, **later))


def test_an_earlier_optimizer_that_trains_what_is_now_held_is_refused():
    earlier = built(model := model_with())
    built(model, groups=frozen())
    with pytest.raises(ValueError, match=r"trains 1\.weight, but a section that was built later"):
        changed(model, earlier)
    built(model, groups=frozen(freeze_statistics=False))
    assert "1._mean" in changed(model, earlier)
