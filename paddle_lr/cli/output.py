"""Writing to a terminal."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from ..config.errors import ConfigError, ConfigWarning, Finding, printable

RED = "1;31"
YELLOW = "1;33"
BLUE = "34"
BOLD = "1"
FAINT = "2"


class UsageError(Exception):
    """The command was called wrongly."""


def styled(text: str, style: str, stream: TextIO | None = None) -> str:
    is_wanted = (stream or sys.stdout).isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    return f"\x1b[{style}m{text}\x1b[0m" if is_wanted and text else text


def counted(number: int, noun: str) -> str:
    ending = "" if number == 1 else "s"
    return f"{number:,} {noun}{ending}"


def severity(finding: Finding) -> str:
    return "error" if isinstance(finding, ConfigError) else "warning"


def report(finding: Finding, stream: TextIO, *, with_code: bool = False) -> None:
    kind = styled(severity(finding), RED if isinstance(finding, ConfigError) else YELLOW, stream)
    position = ":".join(str(part) for part in (finding.file or "paddle-lr", finding.line) if part)
    text = ": ".join(filter(None, (finding.key_path, finding.problem)))
    code = styled(f" [{finding.code}]", FAINT, stream) if with_code else ""
    print(f"{printable(position)}: {kind}: {printable(text)}{code}", file=stream)


@contextmanager
def collected(file: str, verb: str = "read") -> Iterator[list[Finding]]:
    """Catch the warnings and the error about a config. The list is filled at the end."""
    findings: list[Finding] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", UserWarning)
        try:
            yield findings
        except ConfigError as error:
            findings.append(error)
        except (BrokenPipeError, UsageError):
            raise
        except OSError as error:
            findings.append(ConfigError(f"cannot be {verb}: {error.strerror}"))
        except Exception as error:  # A scheduler from another package may raise anything.
            findings.append(ConfigError(f"{type(error).__name__}: {error}"))
    messages = (warning.message for warning in caught)
    findings[:0] = [message if isinstance(message, Finding) else ConfigWarning(str(message)) for message in messages]
    for finding in findings:
        finding.file = finding.file or file
        finding.line = finding.line or 1


def identity(finding: Finding) -> tuple[str | None, int | None, str, str]:
    return finding.file, finding.line, finding.key_path, finding.problem


@contextmanager
def reported(file: str, verb: str = "read") -> Iterator[None]:
    """Print the warnings about a config to standard error, and raise its error."""
    with collected(file, verb) as findings:
        yield
    for finding in {identity(finding): finding for finding in findings}.values():
        if isinstance(finding, ConfigError):
            raise finding
        report(finding, sys.stderr)
