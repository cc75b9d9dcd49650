"""The options that fix a finding under a script. Each is tried on the config before it is offered."""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ...config.errors import ConfigError, ConfigWarning, KeyPath
from ...config.placed import SECTION
from ...config.section import accumulate_in
from ...config.timeline import Timeline
from ...suites.dialects import SECTIONS
from ...suites.overrides import Override
from ...suites.source import plain_number

_OF_A_SCHEDULE = ("long-warmup", "late-boundary", "rising-rate", "unfinished-decay", "zero-rate")
_WARMUP_SHARE = 0.1
# A decay may start after a warm-up.
_DECAY_SHARES = (1.0, 1 - _WARMUP_SHARE)
# The suites' other lengths are in epochs, except in PaddleSeg.
_IN_BATCHES = ("steps", "warmup_steps", "num_warmup_steps", "step_size_up")
_WAITING_KEYS = ("frozen", "delay")
_MOST_ROUNDS = 3
_PLAIN = re.compile(r"[\w.=%+-]+", re.ASCII)
# Within double quotes, no shell reads these characters as anything but text.
_QUOTABLE = re.compile(r"[\w.=%+~ ,:{}\[\]-]+")

Options = list[Override]


def as_typed(options: Sequence[Override]) -> str:
    """Return the options as a user types them, or an empty string if a shell could obey a name in them."""
    words = [f"~{key}" if text is None else f"{key}={text}" for key, text in options]
    if not all(map(_QUOTABLE.fullmatch, words)):
        return ""
    return " ".join(f"-o {word}" if _PLAIN.fullmatch(word) else f'-o "{word}"' for word in words)


class Fixer:
    """`review` builds the config with some options, and so gives its warnings or its error.

    `peak` is the highest rate of the schedule, if another schedule may take its place.
    """

    def __init__(
        self, config: Mapping[str, Any], run: Timeline, review: Callable[[Options], object], peak: float | None
    ) -> None:
        self._config = config
        self._run = run
        self._review = review
        self._peak = peak
        self._known = set(map(_identity, self._findings([]) or ()))

    def options_for(self, finding: ConfigWarning) -> str:
        """Return options as a user types them, or an empty string. They also fix what the first one brings to light."""
        options = self._fixed(finding, [], _MOST_ROUNDS) if _identity(finding) in self._known else None
        return as_typed(options or [])

    def _fixed(self, finding: ConfigWarning, earlier: Options, rounds: int) -> Options | None:
        for candidate in self._candidates(finding, is_first=not earlier):
            options = [*earlier, *candidate]
            found = self._findings(options)
            if found is None or _identity(finding) in map(_identity, found):
                continue
            new = [other for other in found if _identity(other) not in self._known]
            if not new:
                return options
            completed = self._fixed(new[0], options, rounds - 1) if rounds > 1 else None
            if completed:
                return completed
        return None

    def _findings(self, options: Options) -> list[ConfigWarning] | None:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", ConfigWarning)
            try:
                self._review(options)
            except ConfigError:
                return None
        return [warning.message for warning in caught if isinstance(warning.message, ConfigWarning)]

    def _candidates(self, finding: ConfigWarning, is_first: bool) -> Iterator[Options]:
        path = finding.path
        if path and path[0] not in SECTIONS:  # Our options reach no other key.
            return
        if finding.fix:
            yield [(_dotted(key), None if value is None else _as_yaml(value)) for key, value in finding.fix.items()]
        if finding.code in _OF_A_SCHEDULE:
            for key, shares in self._new_shares(finding):
                for value in self._written(key, shares):
                    yield [(_dotted(key), _as_yaml(value))]
            if self._peak and is_first:
                schedule = f"{{name: WarmupCosine, learning_rate: {self._peak:g}, warmup: {_WARMUP_SHARE:.0%}}}"
                yield [(f"{SECTION}.learning_rate", schedule)]
        elif finding.code == "no-effect":
            yield [(_dotted(path), None)]

    def _new_shares(self, finding: ConfigWarning) -> Iterator[tuple[KeyPath, float | list[float]]]:
        """Yield keys, each with a new length or new boundaries as shares of the run."""
        path = finding.path
        written = _value_at(self._config, path)
        if isinstance(written, Mapping):  # The suite derives the length at fault from the run's and the warm-up's.
            lengths = [key for key in written if re.fullmatch("warmup_(epoch|iters|steps)", str(key))]
            yield from (((*path, key), _WARMUP_SHARE) for key in lengths)
        elif finding.code == "long-warmup" or path[-1] in _WAITING_KEYS:
            yield path, _WARMUP_SHARE
        elif path[-1] == "step_size":
            yield path, 0.4
        elif finding.code == "late-boundary":
            count = len(written) if isinstance(written, list) else 2  # That is PaddleDetection's default.
            for room in (1.0, 0.8, 0.5):
                yield path, [room * (1 - 3.0**-number) for number in range(1, count + 1)]
        elif not isinstance(written, list):
            yield from ((path, share) for share in _DECAY_SHARES)

    def _written(self, path: KeyPath, shares: float | list[float]) -> Iterator[Any]:
        """Yield ways to write `shares` in the unit of this key, the plainest first."""
        run = self._run
        epochs = float(run.epochs or 0)
        batches = run.whole_updates * (accumulate_in(self._config) or 1)
        forms: list[Callable[[float], Any]]
        if path[0] == SECTION:
            forms = [lambda share: f"{share:.0%}", lambda share: f"{max(1, round(share * epochs))} epochs"]
        elif not epochs or path[-1] in _IN_BATCHES:
            forms = [lambda share: max(1, round(share * batches))]
        else:
            forms = [lambda share: round(share * epochs), lambda share: plain_number(round(share * epochs, 2))]
        for form in forms:
            value = list(map(form, shares)) if isinstance(shares, list) else form(shares)
            if value:
                yield value


def _identity(finding: ConfigWarning) -> tuple[str, str]:
    return finding.code, finding.key_path


def _dotted(path: Sequence[Any]) -> str:
    return ".".join(map(str, path))


def _as_yaml(value: Any) -> str:
    return json.dumps(value, separators=(",", ":")).replace('"', "")


def _value_at(config: Any, path: KeyPath) -> Any:
    for key in path:
        if not isinstance(config, (Mapping, list)):
            return None
        config = config[key] if isinstance(config, list) and isinstance(key, int) else dict(config).get(key)
    return config
