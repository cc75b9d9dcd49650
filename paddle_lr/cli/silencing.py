"""`--ignore CODE`, and the comment `# noqa: CODE` on a finding's line."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cache

import yaml

from ..config.codes import CODES
from ..config.errors import ConfigError, ConfigWarning, Finding, unknown
from ..config.nodes import MAX_BYTES
from .output import identity

_COMMENT = re.compile(
    r"#\s*noqa\b\s*(?:$|(?=#)|[:\N{FULLWIDTH COLON}]?\s*([a-z-]+(?:\s*[,\N{FULLWIDTH COMMA}]\s*[a-z-]+)*))",
    re.IGNORECASE,
)


class Silencer:
    def __init__(self, ignored: Collection[str]) -> None:
        self._ignored = ignored
        self._errors: set[object] = set()
        self._comments = cache(_comments)

    @property
    def silenced_errors(self) -> int:
        return len(self._errors)

    def left(self, findings: Iterable[Finding]) -> Iterator[Finding]:
        """Yield the findings that are not silenced, and a warning for each unknown code on their lines."""
        for finding in findings:
            codes = self._comments(finding.file or "").get(finding.line or 0, ())
            if finding.code not in (*self._ignored, *codes):
                yield finding
                for code in sorted(set(codes).difference(CODES)):
                    yield ConfigWarning(unknown("code", code, CODES), "", finding.file, finding.line, "no-effect")
            elif isinstance(finding, ConfigError):
                self._errors.add(identity(finding))


def _comments(file: str) -> dict[int, Collection[str]]:
    """Return the codes that each line silences. A bare `# noqa` silences all."""
    with suppress(OSError, yaml.YAMLError), open(file, "rb") as stream:
        reader = yaml.reader.Reader(stream.read(MAX_BYTES))  # It decodes the bytes as the parser does.
        codes: dict[int, Collection[str]] = {}
        for line, text in enumerate(reader.buffer.splitlines(), 1):
            if match := _COMMENT.search(text):
                codes[line] = re.findall(r"[\w-]+", match[1].lower()) if match[1] else CODES
        return codes
    return {}
