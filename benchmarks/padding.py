"""The padding of BERT's tokens in batches of 16, with and without `lengths`. Exits with 1 unless it is halved."""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np

from paddle_lr import ShardedBatchSampler

EXAMPLE = Path(__file__).parents[1] / "examples" / "prompt_tuning"
sys.path.insert(0, str(EXAMPLE))

from bert import load_tokenizer
from reviews import read_reviews

EPOCHS = 10


def padding(lengths: np.ndarray, is_sorted: bool) -> float:
    """Return the number of padding tokens for each real one."""
    sampler = ShardedBatchSampler(lengths, 16, 1, 0, shuffle=True, lengths=lengths if is_sorted else None)
    padded = sum(lengths[batch].max() * len(batch) for _ in range(EPOCHS) for batch in sampler)
    return padded / (EPOCHS * lengths.sum()) - 1


def main() -> int:
    reviews = read_reviews(Path(sys.argv[1]) if sys.argv[1:] else EXAMPLE / "reviews.tsv")
    tokenizer = load_tokenizer("google-bert/bert-base-uncased")
    lengths = np.array([len(tokenizer(review.text)["input_ids"]) for review in reviews])
    plain = padding(lengths, False)
    with_lengths = padding(lengths, True)
    print(f"padding for each token: {plain:.3f}, and {with_lengths:.3f} with lengths ({with_lengths / plain:.2f})")
    return int(with_lengths > plain / 2)


if __name__ == "__main__":
    sys.exit(main())
