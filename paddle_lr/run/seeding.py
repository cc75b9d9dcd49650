"""`set_seed`."""

import random

import numpy as np
import paddle

from ..config import values
from ..config.errors import Place


def set_seed(seed: int) -> None:
    """Seed the global random generators of Python, NumPy and Paddle.

    Args:
        seed: A whole number from 0 to 2 ** 32 - 1.

    Example:
        >>> import paddle, paddle_lr
        >>> paddle_lr.set_seed(7)
        >>> first = paddle.rand([2]).tolist()
        >>> paddle_lr.set_seed(7)
        >>> paddle.rand([2]).tolist() == first
        True
    """
    seed = values.whole(0)(seed, Place(("seed",)))
    np.random.seed(seed)  # First, as it accepts the fewest seeds: a refusal then changes nothing.
    random.seed(seed)
    paddle.seed(seed)
