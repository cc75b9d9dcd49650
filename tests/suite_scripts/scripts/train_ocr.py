"""CONFIG EPOCHS_DONE [--one-line]. It makes the calls that PaddleOCR's script makes."""

import json
import platform
import sys
from pathlib import Path

import paddle
from ppocr.optimizer import IS_OLD, build_optimizer
from ppocr.utils.ema import ModelEMA
from ppocr.utils.save_load import load_model
from probe import BATCHES, Probe

if "--windows" in sys.argv:
    platform.system = lambda: "Windows"
if "--one-line" in sys.argv:
    import paddle_lr

    paddle_lr.configure_suite()


def main(config):
    epochs, model, average = config["Global"]["epoch_num"], Probe(), ModelEMA()
    built = build_optimizer(config["Optimizer"], epochs=epochs, step_each_epoch=BATCHES, model=model)
    optimizer, scheduler, _ = (*built, None) if IS_OLD else built
    if "--own-optimizer" in sys.argv:
        optimizer = paddle.optimizer.SGD(0.1, model.parameters())
    config["Global"]["checkpoints"] = int(sys.argv[2])
    for epoch in range(load_model(config, model, optimizer).get("start_epoch", 1), config["Global"]["epoch_num"] + 1):
        for _ in range(BATCHES - (platform.system() == "Windows")):
            model.loss().backward()
            optimizer.step()
            optimizer.clear_grad()
            average.update(model)
            if not isinstance(scheduler, float) and "--never-step" not in sys.argv:
                scheduler.step()
        paddle.save((model.state_dict(), optimizer.state_dict()), f"epoch_{epoch}")
    print("EMA step", average.step)


main(json.loads(Path(sys.argv[1]).read_text()))
