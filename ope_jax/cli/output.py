"""Printing a report, and writing it to files."""

import glob
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TextIO

from ope_jax.core.errors import InputError, printable
from ope_jax.report.files import check_writable, write_whole


def check_targets(settings: Mapping[str, Any]) -> None:
    """Refuse, before any work, outputs that cannot be written or that would replace an input."""
    logs = settings["log"] if isinstance(settings.get("log"), list) else [settings.get("log")]
    inputs = [*logs, settings.get("join"), settings.get("config"), *settings.get("checkpoints", [])]
    inputs += [file for log in logs if log for file in glob.glob(os.path.expanduser(log), recursive=True)]
    inputs += [
        folder / os.path.expanduser(name.rpartition(":")[0]) for folder, name in settings.get("policy", ())
    ]
    inputs += [
        getattr(module, "__file__", None) for module in list(sys.modules.values())
    ]  # that a policy imported
    given = [Path(os.path.expanduser(path)) for path in inputs if isinstance(path, str | Path)]
    taken: list[Path] = []
    for target in filter(None, map(settings.get, ("output", "html"))):
        path = target.resolve()
        # A folder may link to files elsewhere.
        taken = taken or [
            each.resolve()
            for top in given
            for each in (top, *(top.rglob("*") if top.is_dir() and path.exists() else ()))
        ]
        if any(path.is_relative_to(other) for other in taken):
            raise InputError(
                f"{target} is an input or another output, or lies in the log. Write somewhere else."
            )
        check_writable(target)
        taken.append(path)


def show(text: str, stream: TextIO | None = None) -> None:
    """Text from a file must not drive the terminal."""
    stream = stream or sys.stdout
    encoding, lines = stream.encoding or "utf-8", map(printable, text.split("\n"))
    print("\n".join(lines).encode(encoding, "backslashreplace").decode(encoding), file=stream)


def deliver(
    report: Any, settings: Mapping[str, Any], text: Callable[[], str], json: Callable[[], str]
) -> None:
    if settings.get("output"):
        write_whole(settings["output"], json() + "\n")
    if settings.get("html"):
        report.to_html(settings["html"])
    show(json() if settings.get("json") else text())
