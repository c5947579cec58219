"""Printing a report, and writing it to files."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

from ope_jax.core.errors import InputError
from ope_jax.report.files import check_writable, write_whole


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
        check_writable(target)
        taken.append(path)


def show(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def deliver(
    report: Any, settings: Mapping[str, Any], text: Callable[[], str], json: Callable[[], str]
) -> None:
    if settings.get("output"):
        write_whole(settings["output"], json() + "\n")
    if settings.get("html"):
        report.to_html(settings["html"])
    show(json() if settings.get("json") else text())
