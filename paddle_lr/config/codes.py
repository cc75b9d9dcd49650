"""The code of each kind of finding. Users write these in commands and comments, so a code is never renamed."""

from typing import Literal, get_args

Code = Literal[
    # Errors
    "invalid",
    "not-yaml",
    "not-supported",
    # Keys
    "no-effect",
    "ignored-key",
    "duplicate-key",
    "stray-key",
    "misspelt-key",
    "extra-values",
    "no-length",
    "no-optimizer",
    # Rates
    "long-warmup",
    "late-boundary",
    "rising-rate",
    "unfinished-decay",
    "zero-rate",
    "units",
    "small-batch",
    # Suites
    "old-release",
    "suite-differs",
    "replaced",
    # These need a model, a saved state or a trainer, or come from another package.
    "other",
]
CODES: tuple[Code, ...] = get_args(Code)
