"""The real trainer of ppvideo: CONFIG EPOCHS_DONE."""

import importlib.util
import inspect
import sys
from unittest import mock

import numpy as np
import paddle
from probe import Probe

# The wheel holds the repository, whose folder the trainer expects on the path.
sys.path.append(importlib.util.find_spec("ppvideo").submodule_search_locations[0])
# It asks for a GPU, and for names that Python and Paddle have dropped.
paddle.set_device, inspect.getargspec = lambda _: paddle.CPUPlace(), inspect.getfullargspec
for name in ("", ".framework", ".dygraph", ".layer_helper", ".data_feeder"):
    sys.modules[f"paddle.fluid{name}"] = paddle.fluid = mock.MagicMock()

from paddlevideo.loader.registry import DATASETS  # noqa: E402
from paddlevideo.modeling.registry import RECOGNIZERS  # noqa: E402
from paddlevideo.tasks import train_model  # noqa: E402
from paddlevideo.utils import config as configs  # noqa: E402


@RECOGNIZERS.register()
class Net(Probe):
    def forward(self, data, mode):
        return {"loss": self.loss()}


@DATASETS.register()
class Clips(paddle.io.Dataset):
    def __init__(self, size, pipeline):
        self._size = size

    def __len__(self):
        return self._size

    def __getitem__(self, index):
        return [np.zeros(1, "float32")]


config = configs.parse_config(sys.argv[1])
size = 9 if "GRADIENT_ACCUMULATION" in config else 4
config.update(MODEL={"framework": "Net"}, DATASET={"batch_size": 1, "train": {"format": "Clips", "size": size}})
config.update(PIPELINE={"train": {}}, model_name="net", output_dir="out", resume_epoch=int(sys.argv[2]))
configs.create_attr_dict(config)
train_model(config, parallel=False, validate=False)
