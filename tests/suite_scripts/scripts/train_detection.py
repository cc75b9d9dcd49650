"""The real trainer of paddledet: CONFIG EPOCHS_DONE."""

import sys

import numpy as np
import paddle
from ppdet.core.workspace import load_config, register
from ppdet.engine import Trainer
from probe import BATCH_SIZE, BATCHES, Probe


class Images:
    def set_epoch(self, epoch):
        pass


class Batches(list):
    dataset = Images()


@register
class Net(Probe):
    def load_meanstd(self, transforms):
        pass

    def forward(self, data):
        return {"loss": self.loss()}


# PaddleYOLO's trainer does this to the optimizer before each batch. Its loss grows with the batch.
class YOLOv5(Net):
    def forward(self, data):
        trainer.optimizer._momentum = trainer.optimizer._default_dict["momentum"] = 0.5
        return {"loss": super().forward(data)["loss"] * (BATCH_SIZE or 1)}


register(YOLOv5)
config, done = load_config(sys.argv[1]), int(sys.argv[2])
config.update(worker_num=0, metric="none", save_dir="out", snapshot_epoch=2, log_iter=1, use_gpu=False)
config.update(TestReader={"sample_transforms": []}, EvalDataset=None, TrainDataset=Images)
config.setdefault("architecture", "Net")
config["TrainReader"].update(batch_size=1)
sys.modules["ppdet.data.reader"].TrainReader.__call__ = lambda *_: Batches({"x": np.zeros(1)} for _ in range(BATCHES))
if paddle.distributed.get_world_size() > 1:
    paddle.distributed.init_parallel_env()
trainer = Trainer(config)
if done:
    trainer.resume_weights(f"out/config/{done - 1}")
    print("EMA step", trainer.use_ema and trainer.ema.step)
trainer.train()
