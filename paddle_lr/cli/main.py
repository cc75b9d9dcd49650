"""The command line. Nothing here imports Paddle, or NumPy, before a command runs."""

from __future__ import annotations

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NoReturn

from .. import __version__
from ..config.codes import CODES
from ..config.errors import ConfigError, printable, shown, unknown
from .output import UsageError, report

_INTERRUPTED = 130
_PIPE_CLOSED = 141


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def _count(text: str) -> int:
    if not text.replace("_", "").isdecimal() or not 0 < int(text) < 10**15:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, got {shown(text)}")
    return int(text)


def _epochs(text: str) -> float:
    if not 0 < float(text) < 1e15:
        raise ValueError(text)
    return float(text)


_epochs.__name__ = "number of epochs"  # argparse names the function in its message.


def _override(text: str) -> tuple[str, str | None]:
    from ..suites.overrides import parse_override

    try:
        return parse_override(text)
    except ConfigError as error:
        raise argparse.ArgumentTypeError(error.problem) from None


def _codes(text: str) -> list[str]:
    codes = text.lower().replace(",", " ").split()
    for code in codes:
        if code not in CODES:
            raise argparse.ArgumentTypeError(unknown("code", code, CODES))
    return codes


def _add_overrides(add: Any) -> None:
    add(
        "-o",
        dest="overrides",
        type=_override,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="change a key, such as Optimizer.lr.warmup_epoch=5; several may follow one -o, and ~KEY removes one",
    )


def _parser() -> argparse.ArgumentParser:
    run = _Parser(add_help=False)
    options = run.add_argument_group("the run")
    add = options.add_argument
    add("--iters-per-epoch", type=_count, metavar="N", help="optimizer updates in an epoch")
    add("--samples", type=_count, metavar="N", help="samples in an epoch; with the batch size, gives the updates")
    add("--global-batch-size", type=_count, metavar="N", help="samples in one update, over all ranks")
    add_length = options.add_mutually_exclusive_group().add_argument
    add_length("--epochs", type=_epochs, metavar="N", help="the length of the run, in place of the file's")
    add_length("--max-steps", type=_count, metavar="N", help="the same, as a number of updates")
    _add_overrides(add)
    description = "See and check learning-rate configs: OPTIMIZER sections, and the files of Paddle's suites."
    parser = _Parser(prog="paddle-lr", description=description, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, text: str, *parents: _Parser) -> Any:
        subparser = commands.add_parser(name, help=text, description=text, parents=parents, allow_abbrev=False)
        subparser.set_defaults(parser=subparser)
        return subparser.add_argument

    choice = _Parser(add_help=False)
    choice.add_argument("--optimizer", type=_count, metavar="N", help="only the Nth of a PaddleClas list, from 1")
    add = command("check", "find mistakes in configs", run)
    add("files", nargs="+", metavar="FILE_OR_FOLDER")
    add("--strict", action="store_true", help="exit with 1 on warnings too")
    add("--skip-fragments", action="store_true", help="skip named files that would be skipped in a folder")
    add("--trainer-args", action="store_true", help="in a folder, also read the argument files of PaddleNLP's Trainer")
    add(
        "--ignore",
        type=_codes,
        action="extend",
        default=[],
        metavar="CODE",
        help="silence these; commas separate several",
    )
    add("--format", type=str.lower, choices=("text", "json"), default="text", help="by default, text")
    add = command("show", "draw a schedule, or the logs of runs, in the terminal", run, choice)
    add("files", nargs="+", metavar="FILE_OR_RUN", help="one config, or the output_dir of each run")
    add("--format", type=str.lower, choices=("chart", "csv", "json"), default="chart", help="by default, chart")
    add = command("plot", "draw schedules, or the logs of runs, as a picture", run, choice)
    add("files", nargs="+", metavar="FILE_OR_RUN", help="configs, or the output_dir of each run")
    add("--output", required=True, metavar="FILE", help="a .png or .svg file")
    add = command("convert", "print a suite's file as an OPTIMIZER section", run, choice)
    add("files", nargs=1, metavar="FILE")
    add = command("export", "write the weights of a run or a checkpoint, for inference")
    add("source", metavar="RUN_OR_CHECKPOINT", help="a run's output_dir gives its newest checkpoint")
    add("file", metavar="FILE", help="a .pdparams or .safetensors file")
    add("--raw", action="store_true", help="the weights that train, and not their average")
    add = command("list", "list the schedulers, or explain one")
    add("name", nargs="?", metavar="NAME")
    command("schema", "print the JSON Schema of a config, with which an editor completes and checks keys")
    command("doctor", "check the optimizers, mixed precision and a resume on this machine's device; it sends nothing")
    script = _Parser(add_help=False)
    _add_overrides(script.add_argument)
    script.add_argument("script", metavar="SCRIPT", help="such as tools/train.py")
    script.add_argument("arguments", nargs="*", metavar="ARGS", help="the script's own arguments")
    add = command("run", "run the training script of a suite or of PaddleX with our optimizer and scheduler", script)
    add("--dry-run", action="store_true", help="print the warnings, the table and the chart, and do not train")
    add = command("find", "suggest a learning rate, from a short run of such a script that saves nothing", script)
    add("--output", metavar="FILE", help="also draw the curve as a .png or .svg file")
    return parser


def _position_of_script(words: Sequence[str]) -> int:
    """Return where our options end, in the words of `run` or `find`."""
    is_in_overrides = False
    for position, (before, word) in enumerate(zip(words, words[1:]), 1):
        is_in_overrides = before == "-o" or (is_in_overrides and "=" in word)
        if not (word.startswith("-") or before == "--output" or is_in_overrides):
            return position
    return len(words)


def _with_one_override_each(words: Sequence[str]) -> list[str]:
    """Repeat `-o` in `-o a=1 b=2`, which the suites take. A list in argparse would swallow the files after it."""
    spread: list[str] = []
    for word in words:
        is_another = spread[-2:-1] == ["-o"] and "=" in word and not word.startswith("-")
        if is_another:
            spread.append("-o")
        spread.append(word)
    return spread


def _run(args: argparse.Namespace) -> int:
    if getattr(args, "samples", None) and args.iters_per_epoch:
        raise UsageError("give either --samples or --iters-per-epoch")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Paddle warns of its compiler cache as it is imported.
        command = import_module(f".{'listing' if args.command == 'list' else args.command}", __package__)
    code = command.run(args)
    sys.stdout.flush()
    return code


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    words = list(sys.argv[1:] if argv is None else argv)
    if words[:1] in (["run"], ["find"]):  # The other words are the script's, and so are its errors.
        ours = _position_of_script(words) + 1
        args = _parser().parse_args(_with_one_override_each(words[:ours]))
        args.arguments = words[ours:]
        if "--dry-run" in args.arguments:
            args.parser.error("write --dry-run before the script, as in `paddle-lr run --dry-run tools/train.py`")
        return import_module(f".{args.command}", __package__).run(args)
    args = _parser().parse_args(_with_one_override_each(words))
    try:
        return _run(args)
    except UsageError as error:
        args.parser.error(str(error))
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more as it exits.
        return _PIPE_CLOSED
    except KeyboardInterrupt:
        return _INTERRUPTED
    except ConfigError as error:
        report(error, sys.stderr)
    except Exception as error:  # A scheduler from another package may raise anything.
        is_paddle = isinstance(error, ModuleNotFoundError) and error.name == "paddle"
        problem = "this needs PaddlePaddle: run `pip install paddlepaddle`" if is_paddle else str(error)
        report(ConfigError(problem or type(error).__name__, file="paddle-lr"), sys.stderr)
    return 1
