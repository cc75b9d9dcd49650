"""CONFIG EPOCHS_DONE."""

import json
import logging
import sys
from pathlib import Path

from ppcls.engine.engine import Engine


class AttrDict(dict):
    """As in PaddleClas, a missing attribute is a KeyError."""

    __getattr__ = dict.__getitem__


logging.basicConfig(level=logging.INFO, stream=sys.stdout, force=True)
config = json.loads(Path(sys.argv[1]).read_text(), object_hook=AttrDict)
config.Global["checkpoints"] = int(sys.argv[2])
Engine(config).train()
