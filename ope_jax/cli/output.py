"""Printing a report, and writing it to files."""

import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ope_jax.core.errors import InputError


def check_targets(settings: Mapping[str, Any]) -> None:
    """Refuse, before any work, outputs that cannot be written or that would replace an input."""
    inputs = [settings.get(name) for name in ("log", "join", "config")] + settings.get("checkpoints", [])
    taken = [path.resolve() for path in inputs if path]
    for target in filter(None, map(settings.get, ("output", "html"))):
        path = target.resolve()
        if any(path.is_relative_to(other) for other in taken):
            raise InputError(
                f"{target} is an input or another output, or lies in the log. Write somewhere else."
            )
        if (
            (path.exists() and not path.is_file())
            or not path.parent.is_dir()
            or not os.access(path.parent, os.W_OK)
        ):
            raise InputError(
                f"{target} cannot be written: it must be a file in a folder that you may write to."
            )
        taken.append(path)


def write_whole(target: Path, write: Callable[[Path], Any]) -> None:
    """`target` appears complete or not at all."""
    target = target.resolve()
    with TemporaryDirectory(prefix=".ope-jax-", dir=target.parent) as folder:
        draft = Path(folder, target.name)
        write(draft)
        draft.replace(target)


def show(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def deliver(
    report: Any, settings: Mapping[str, Any], text: Callable[[], str], json: Callable[[], str]
) -> None:
    if settings.get("output"):
        write_whole(settings["output"], lambda path: path.write_text(json() + "\n", "utf-8"))
    if settings.get("html"):
        write_whole(settings["html"], report.to_html)
    show(json() if settings.get("json") else text())
