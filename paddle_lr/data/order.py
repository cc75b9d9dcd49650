"""The order of an epoch, readable at any position. Saved positions depend on it, so it must never change."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

# A Feistel network reaches only some orders of a few samples, so small sets are shuffled whole.
_LARGEST_LISTED = 2**16
_ROUNDS = 4
_LONGEST_WINDOW = 2048
_FEWEST_WINDOWS = 3


@dataclass(frozen=True, eq=False)
class Order:
    """The order of one epoch's samples, which is shuffled only if there is a `seed`.

    It knows of no rank or batch size, so a position means the same under any.
    """

    size: int
    seed: int | None
    epoch: int
    lengths: np.ndarray | None = None
    # The running sum of the samples' weights. With it, each position is a draw of its own.
    cumulative_weights: np.ndarray | None = None

    def take(self, positions: np.ndarray) -> np.ndarray:
        """Return the samples at `positions`. With `lengths`, the work grows with the span that they cover."""
        if self.lengths is None or not len(positions):
            return self._shuffled(positions)
        width = min(_LONGEST_WINDOW, -(-self.size // _FEWEST_WINDOWS))
        first = positions.min() // width * width
        stop = (positions.max() // width + 1) * width
        covered = np.arange(first, min(stop, self.size))
        samples = self._shuffled(covered)
        windows = covered // width
        # Windows rise and fall in turn, so a batch that lies across two of them is even as well.
        falls = (windows + (0 if self.seed is None else self.epoch)) % 2
        signed_lengths = self.lengths[samples] * (1.0 - 2 * falls)
        by_length = np.lexsort((signed_lengths, windows))
        return samples[by_length[positions - first]]

    def _shuffled(self, positions: np.ndarray) -> np.ndarray:
        if self.seed is None:
            return positions
        if self.cumulative_weights is not None:
            return self._drawn(positions, self.cumulative_weights)
        if self.size <= _LARGEST_LISTED:
            return self._listed[positions]
        samples = self._permuted(positions.astype(np.uint64))
        # The network permutes up to the next power of two. Walking on from outside leads back in, one to one.
        outside = np.flatnonzero(samples >= self.size)
        while len(outside):
            samples[outside] = self._permuted(samples[outside])
            outside = outside[samples[outside] >= self.size]
        return samples.astype(np.int64)

    def _drawn(self, positions: np.ndarray, cumulative_weights: np.ndarray) -> np.ndarray:
        bits = positions.astype(np.uint64)
        for key in self._keys[0]:
            bits = _mixed(bits + key)
        shares = (bits >> np.uint64(12)) / 2.0**52
        return np.searchsorted(cumulative_weights, shares * cumulative_weights[-1], side="right")

    def _permuted(self, numbers: np.ndarray) -> np.ndarray:
        bits = (self.size - 1).bit_length()
        low_bits = np.uint64(bits // 2)
        high_bits = np.uint64(bits - bits // 2)
        high = numbers >> low_bits
        low = numbers & np.uint64(2 ** (bits // 2) - 1)
        for high_key, low_key in self._keys:
            high ^= _mixed(low + high_key) >> (np.uint64(64) - high_bits)
            low ^= _mixed(high + low_key) >> (np.uint64(64) - low_bits)
        return high << low_bits | low

    @cached_property
    def _listed(self) -> np.ndarray:
        return self._generator().permutation(self.size)

    @cached_property
    def _keys(self) -> np.ndarray:
        return self._generator().randint(2**64, size=(_ROUNDS, 2), dtype=np.uint64)

    def _generator(self) -> np.random.RandomState:
        # NumPy promises that RandomState's streams stay as they are, and Generator's need not.
        return np.random.RandomState([*divmod(self.seed or 0, 2**32), self.epoch])


def _mixed(numbers: np.ndarray) -> np.ndarray:
    """Apply SplitMix64's two multiplications, after which every bit affects the high ones."""
    numbers = (numbers ^ numbers >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    return (numbers ^ numbers >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
