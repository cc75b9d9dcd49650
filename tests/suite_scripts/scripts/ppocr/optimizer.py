"""Stands in for PaddleOCR, whose optimizers are not on PyPI."""

import os
import warnings

import paddle

warnings.filterwarnings("ignore")
IS_OLD = "OLD_PADDLEOCR" in os.environ
if not IS_OLD:
    CosineWeightDecayScheduler = object


def build_optimizer(config, epochs, step_each_epoch, model):
    """The suite's own, for a constant rate. Its checkpoint then has no scheduler."""
    rate = config["lr"]["learning_rate"]
    return paddle.optimizer.Momentum(rate, config["momentum"], model.parameters()), rate, None
