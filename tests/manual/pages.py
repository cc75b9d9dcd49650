"""Follows a page of the manual as a reader would.

A block is saved as a file if its title or its first comment names one. Other Python runs in one namespace for the page,
and each line of shell runs. A block with the title `Output` must be in what the block before it printed, where `...`
stands for any lines, or for the start of the first.
"""

import contextlib
import io
import os
import re
import shlex
import sys
from pathlib import Path
from typing import NamedTuple

from paddle_lr.cli.main import main

from ..support import ROOT, run_isolated

README = ROOT / "README.md"
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
# Its loop needs a pipeline, so tests/parallel runs it.
FRAGMENT = ROOT / "docs/reference/parallel.md"
_NUMBER = r"\d+\.\d+(?:e-\d+)?"


class Block(NamedTuple):
    language: str
    title: str
    code: str

    @property
    def is_output(self):
        return self.title in ("Output", "输出")

    @property
    def file(self):
        named = re.match(r"# (\w+\.\w+)\n", self.code)
        return named[1] if named else "" if self.is_output else self.title


class _Terminal(io.StringIO):
    encoding = "utf-8"


def blocks_of(page, language=None):
    found = re.findall(r'(?s)```(\w*)(?: title="(.*?)")?\n(.*?)```', page.read_text(encoding="utf-8"))
    return [Block(*fields) for fields in found if language in (None, fields[0])]


def outputs_of(page):
    """Each output that the page shows, with the real one. It works in the current folder."""
    names, printed = {"__name__": "__main__"}, ""
    for block in blocks_of(page):
        if block.is_output:
            yield block.code, printed
        elif block.file:
            Path(block.file).write_text(block.code, encoding="utf-8")
        elif block.language == "python":
            with contextlib.redirect_stdout(io.StringIO()) as stream:
                exec(block.code, names)
            printed = stream.getvalue()
        elif block.language == "sh":
            printed = "".join(map(_run, block.code.splitlines()))


def _run(line):
    words = shlex.split(line, comments=True)
    if words[:2] == ["pip", "install"]:  # The tests' own set-up does this. The extras must exist.
        extras = re.fullmatch(r"\.\[(.*)\]", words[2])[1].split(",")
        assert all(f'"{extra}":' in (ROOT / "setup.py").read_text(encoding="utf-8") for extra in extras)
        return ""
    if words[0] == "make":  # One of them runs these tests.
        assert f"\n{words[1]}:" in (ROOT / "Makefile").read_text(encoding="utf-8")
        return ""
    if words[0] == "paddle-lr" and words[1] not in ("run", "find", "schema"):
        with contextlib.redirect_stdout(_Terminal()) as stream:
            code = main(words[1:])
        assert code == (": error: " in stream.getvalue()), stream.getvalue()
        return stream.getvalue()
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = ["env", f"PATH={path}", "POD_IP=127.0.0.1", "PYTHONUNBUFFERED=1"]
    script = line.replace(" examples/", f" {ROOT}/examples/")
    return run_isolated(".", *environment, "sh", "-c", f"exec 2>&1; {script}")


def is_shown(shown, printed):
    """Decimals may differ a little, as they do between processors."""
    if all(line.startswith("...") for line in shown.splitlines()) and shown.count("\n") > 1:
        return all(is_shown(line, printed) for line in shown.splitlines(keepends=True))
    start, shown = ("", shown[3:]) if shown.startswith("...") else ("(?m)^", shown)
    escaped = (re.escape(re.sub(_NUMBER, "\0", line.rstrip())) for line in shown.splitlines())
    lines = [r"(?:.*\n)*?" if line == r"\.\.\." else line.replace("\0", f"({_NUMBER})") + r" *\n" for line in escaped]
    return any(
        all(abs(float(a) - float(b)) <= 0.02 * float(a) for a, b in zip(re.findall(_NUMBER, shown), match.groups()))
        for match in re.finditer(start + "".join(lines), printed)
    )
