"""The `ope-jax` command. Each subcommand is imported when it runs, so that `--help` is instant."""

import argparse
import os
import re
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

from ope_jax.cli.output import show
from ope_jax.cli.settings import DECIDING, EVALUATING, POLICIES, READING, WRITING, add_flags
from ope_jax.core.errors import InputError

# Those that end a process by default, and can be caught.
STOPPING = "SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGALRM", "SIGUSR1", "SIGUSR2", "SIGXCPU"


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self._negative_number_matcher = re.compile(r"-(\.?\d|inf)", re.IGNORECASE)  # not flags: -1e3 and -inf

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See {self.prog} --help.")


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="ope-jax", description="Estimate the values of candidate policies from a log.")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")

    def command(name: str, summary: str, reads: bool = True) -> argparse.ArgumentParser:
        sub = commands.add_parser(
            name, help=summary, description=summary.capitalize() + ".", allow_abbrev=False
        )
        if reads:
            sub.add_argument(
                "log",
                nargs="*",
                type=Path,
                metavar="LOG",
                help="files, folders or patterns, or a TOML config",
            )
            sub.add_argument(
                "--config", type=Path, metavar="FILE", help="settings in TOML; flags override them"
            )
            add_flags(sub, "reading the log", READING)
        return sub

    demo = command("demo", "evaluate candidates on a simulated log, beside their true values", reads=False)
    add_flags(demo, "output", WRITING)
    demo.add_argument("--seed", type=int, default=0, metavar="N", help="for the simulated log (default: 0)")
    add_flags(
        command("inspect", "show what is understood of a log, and what looks wrong"), "output", WRITING[:1]
    )
    evaluate = command("evaluate", "estimate each candidate's value, with an interval and a verdict")
    add_flags(evaluate, "estimating", EVALUATING)
    add_flags(evaluate, "deciding", DECIDING)
    add_flags(evaluate, "candidates as functions", POLICIES)
    add_flags(evaluate, "output", WRITING)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0, or 2 for bad input, 3 for a gate not passed, 1 for any other failure, 130 if interrupted."""
    with _signals() as caught:
        try:
            return _run(argv)
        except BaseException as error:
            # A library that is interrupted may raise an error of its own in place of KeyboardInterrupt.
            if caught or isinstance(error, KeyboardInterrupt):
                return _fail("Interrupted.", 128 + (caught or [signal.SIGINT])[0])
            if isinstance(error, BrokenPipeError):
                os.dup2(
                    os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno()
                )  # or exit would flush, and fail
                return 1
            if isinstance(error, InputError):
                return _fail(str(error), 2)
            if isinstance(error, MemoryError):
                return _fail("Out of memory. Save the log as Parquet, which is read in batches.", 1)
            if isinstance(error, OSError):
                return _fail(str(error), 1)
            if isinstance(error, SystemExit) or sys.flags.dev_mode:
                raise
            cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
            return _fail(f"Failed with {cause}. For a traceback, run python -X dev -m ope_jax.", 1)


def _run(argv: Sequence[str] | None) -> int:
    parser = make_parser()
    arguments, status = parser.parse_args(argv), None
    if arguments.command is None:
        parser.print_help()
    else:
        status = import_module(f"ope_jax.cli.{arguments.command}").run(arguments)
    sys.stdout.flush()
    return status or 0


def _fail(message: str, status: int) -> int:
    show(f"ope-jax: {message}", sys.stderr)
    return status


@contextmanager
def _signals() -> Iterator[list[int]]:
    """Stop on Ctrl-C or a kill by unwinding, so that temporary files are removed."""
    caught: list[int] = []

    def stop(number: int, _: Any) -> None:
        caught.append(number)
        raise KeyboardInterrupt

    numbers = (getattr(signal, name) for name in STOPPING if hasattr(signal, name))
    # One that is ignored, as under nohup, stays so.
    before = {n: signal.signal(n, stop) for n in numbers if signal.getsignal(n) != signal.SIG_IGN}
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
