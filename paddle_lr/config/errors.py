"""Errors and warnings that say where in a config they arose."""

from __future__ import annotations

import difflib
import reprlib
import warnings
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from .codes import Code

KeyPath = tuple[Hashable, ...]

# What other libraries call things, where the spelling gives no hint.
_SYNONYMS = {
    "lr": ("learning_rate",),
    "learning_rate": ("lr", "max_lr", "base_lr"),
    "max_grad_norm": ("grad_clip",),
    "clip_norm": ("value", "grad_clip"),
    "type": ("name",),
}
_LONGEST_SHOWN = 80
_shortener = reprlib.Repr()
_shortener.maxstring = _shortener.maxother = _LONGEST_SHOWN
_shortener.maxlevel = 2


def shown(value: object) -> str:
    """Format a user's value for a message: short, and with control characters escaped."""
    return _shortener.repr(dict(value) if isinstance(value, Mapping) else value)


def nearest(name: object, valid: Iterable[object], cutoff: float = 0.75) -> str:
    """Return a hint for a message, naming the valid name most like `name`, if one is close."""
    by_folded = {str(candidate).casefold(): candidate for candidate in valid}
    matches = difflib.get_close_matches(str(name)[:_LONGEST_SHOWN].casefold(), by_folded, n=1, cutoff=cutoff)
    return f" (did you mean {shown(by_folded[matches[0]])}?)" if matches else ""


def printable(text: str) -> str:
    """Escape control characters, so that a terminal shows them and does not obey them."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def unknown(kind: str, name: object, valid: Iterable[str]) -> str:
    names = sorted(valid, key=str.casefold)
    text = str(name).casefold()
    longer = [candidate for candidate in names if len(text) >= 3 and candidate.casefold().startswith(text)]
    guesses = (*_SYNONYMS.get(text, ()), *sorted(longer, key=len))
    meant = next((guess for guess in guesses if guess in names), name)
    return f"unknown {kind} {shown(name)}{nearest(meant, names)}. Valid: {', '.join(names)}"


def _located(problem: str, key_path: str, file: str | None, line: int | None) -> str:
    position = ":".join(str(part) for part in (file, line) if part is not None)
    return ": ".join(part for part in (position, key_path, problem) if part)


class Finding(Exception):
    """Reads as `file:line: key.path: problem`, without the parts that are unknown."""

    code: Code = "other"

    def __init__(
        self,
        problem: str,
        key_path: str = "",
        file: str | None = None,
        line: int | None = None,
        code: Code | None = None,
    ) -> None:
        super().__init__(_located(problem, key_path, file, line))
        self.code = code or self.code
        self.problem = problem
        self.key_path = key_path
        self.file = file
        self.line = line


class ConfigError(Finding, ValueError):
    """A mistake in a config. It is a `ValueError`, and reads as `file:line: key.path: problem`.

    Args:
        problem: What is wrong, and what to do about it.
        key_path: The key, such as `OPTIMIZER.weight_decay`.
        file: The config's file, if it has one.
        line: The key's line in that file.
        code: The kind of mistake, such as `invalid`, as `paddle-lr check` prints it.

    Example:
        >>> import paddle_lr
        >>> try:
        ...     paddle_lr.schedule_from_config({"OPTIMIZER": {"learning_rate": -1}})
        ... except paddle_lr.ConfigError as error:
        ...     error.key_path, error.problem
        ('OPTIMIZER.learning_rate', 'must not be negative, got -1')
    """

    code: Code = "invalid"

    def as_warning(self, preface: str = "") -> ConfigWarning:
        return ConfigWarning(preface + self.problem, self.key_path, self.file, self.line, self.code)


class NotSupported(ConfigError):
    """The config may be right for its own suite, but we have no translation of it."""

    code: Code = "not-supported"


class ConfigWarning(Finding, UserWarning):
    """A config that builds, but may not do what its author meant. It is a `UserWarning`.

    Args:
        problem: What is doubtful, and what to do about it.
        key_path: The key, such as `OPTIMIZER.weight_decay`.
        file: The config's file, if it has one.
        line: The key's line in that file.
        code: The kind of finding, such as `no-effect`, as `paddle-lr check` prints it.

    Example:
        >>> import warnings, paddle_lr
        >>> with warnings.catch_warnings():
        ...     warnings.simplefilter("error", paddle_lr.ConfigWarning)
        ...     paddle_lr.schedule_from_config({"OPTIMIZER": {"learning_rate": 0.1}, "weight_decay": 0.01})
        Traceback (most recent call last):
        paddle_lr.config.errors.ConfigWarning: weight_decay: stands beside OPTIMIZER, where it has no effect...
    """

    path: KeyPath = ()
    fix: Mapping[KeyPath, object] | None = None


@dataclass(frozen=True)
class Place:
    """A key in a config. `lines` holds the line of every key of its file.

    `children` are the places of keys that were written elsewhere: in an included file, or in a suite's words.
    """

    path: KeyPath = ()
    file: str | None = None
    lines: Mapping[KeyPath, int] = field(default_factory=dict, repr=False, compare=False)
    children: Mapping[Hashable, Place] = field(default_factory=dict, repr=False, compare=False)

    def at(self, *keys: Hashable) -> Place:
        if not keys:
            return self
        if keys[0] in self.children:
            return self.children[keys[0]].at(*keys[1:])
        return Place(self.path + keys, self.file, self.lines)

    @property
    def key_path(self) -> str:
        return "".join(map(_path_part, self.path)).removeprefix(".")

    @property
    def line(self) -> int | None:
        """The key's line or, for a key that is not in the file, that of the closest mapping around it."""
        prefixes = (self.path[:length] for length in range(len(self.path), -1, -1))
        return next((self.lines[prefix] for prefix in prefixes if prefix in self.lines), None)

    def error(self, problem: str, line: int | None = None, *, kind: type[ConfigError] = ConfigError) -> ConfigError:
        return kind(problem, self.key_path, self.file, line or self.line)

    def warn(self, problem: str, code: Code, fix: Mapping[KeyPath, object] | None = None) -> None:
        """`fix` has the values that would settle it, by their keys. None removes a key."""
        warning = ConfigWarning(problem, self.key_path, self.file, self.line, code)
        warning.path = self.path
        warning.fix = fix
        warnings.warn(warning, stacklevel=2)


def _path_part(key: Hashable) -> str:
    is_plain = isinstance(key, str) and key.isprintable() and len(key) <= _LONGEST_SHOWN
    return f".{key}" if is_plain else f"[{shown(key)}]"


_current_place: ContextVar[Place | None] = ContextVar("current_place", default=None)


def argument(*keys: Hashable) -> Place:
    """Return the place of an argument of the object under construction, or just its name outside `constructing`."""
    return (_current_place.get() or Place()).at(*keys)


@contextmanager
def constructing(name: str, place: Place) -> Iterator[None]:
    """Attribute to `place` whatever the constructor of `name` says about its arguments."""
    token = _current_place.set(place)
    try:
        yield
    except ConfigError:
        raise
    # Paddle's constructors, and those modelled on them, refuse arguments in all of these ways.
    except (ArithmeticError, AssertionError, NotImplementedError, TypeError, ValueError) as error:
        raise place.error(f"{name} refused its arguments: {str(error).strip() or type(error).__name__}") from error
    finally:
        _current_place.reset(token)
