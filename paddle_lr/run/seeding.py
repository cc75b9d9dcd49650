"""`set_seed`."""

import random

import numpy as np
import paddle

from ..config import values
from ..config.errors import Place


def set_seed(seed: int) -> None:
    """Seed `random`, NumPy and Paddle."""
    seed = values.whole(0)(seed, Place(("seed",)))
    np.random.seed(seed)  # First, as it accepts the fewest seeds: a refusal then changes nothing.
    random.seed(seed)
    paddle.seed(seed)
