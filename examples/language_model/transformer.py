"""A small transformer that predicts the next byte of Python's own help texts."""

from __future__ import annotations

from pydoc_data.topics import topics

import numpy as np
import paddle
from paddle import nn

LENGTH = 32
WIDTH = 96
HEADS = 2
LAYERS = 2


def windows() -> tuple[np.ndarray, np.ndarray]:
    """Return rows of `LENGTH + 1` bytes, to train on and to validate on. Topics share lines; each counts once."""
    lines = dict.fromkeys(line for name in sorted(topics) for line in topics[name].splitlines())
    text = np.frombuffer("\n".join(lines).encode(), np.uint8).astype("int64")
    rows = text[: len(text) - len(text) % (LENGTH + 1)].reshape(-1, LENGTH + 1)
    is_held_out = np.arange(len(rows)) % 64 == 0
    return rows[~is_held_out], rows[is_held_out]


class Block(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(WIDTH)
        self.attention = nn.MultiHeadAttention(WIDTH, HEADS)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.ReLU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: paddle.Tensor, mask: paddle.Tensor) -> paddle.Tensor:
        x = x + self.attention(self.attention_norm(x), attn_mask=mask)
        return x + self.mlp(x)


class LanguageModel(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.bytes = nn.Embedding(256, WIDTH)
        self.positions = nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.LayerList(Block() for _ in range(LAYERS))
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, rows: paddle.Tensor) -> paddle.Tensor:
        """Return the mean loss of each next byte, in nats."""
        x = self.bytes(rows[:, :-1]) + self.positions(paddle.arange(LENGTH))
        mask = paddle.triu(paddle.full([LENGTH, LENGTH], -1e9), 1)
        for block in self.blocks:
            x = block(x, mask)
        return nn.functional.cross_entropy(self.head(self.norm(x)), rows[:, 1:])
