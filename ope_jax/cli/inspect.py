"""`ope-jax inspect`."""

import argparse
import json
import textwrap
from typing import Any

from ope_jax.cli.output import show
from ope_jax.cli.settings import READING, gather, pick
from ope_jax.logs.formats.table import listing
from ope_jax.logs.summary import summarize


def run(arguments: argparse.Namespace) -> None:
    settings = gather(arguments)
    summary = summarize(settings["log"], **pick(settings, READING))
    show(json.dumps(summary, indent=2, allow_nan=False) if settings.get("json") else describe(summary))


def describe(summary: dict[str, Any]) -> str:
    lines = {
        "Episodes": f"{summary['episodes']:,}, with {summary['steps']:,} steps",
        "Lengths": _spread(summary["lengths"]),
        "Ends": ", ".join(f"{count:,} {end}" for end, count in (summary["ends"] or {}).items())
        or "no flags, so every episode counts as finished",
        "Actions": _actions(summary["actions"]),
        "Propensities": _spread(summary["propensities"]) if summary["propensities"] else "not logged",
        "Rewards": _spread(summary["rewards"]),
        "Returns": _spread(summary["returns"]) + ", undiscounted",
        "Observations": _observations(summary["observations"]),
        "Candidates": listing(summary["candidates"], 20) or "none",
        "Columns": "; ".join(
            role if own == [role] else f"{role} = {listing(own, 12)}"
            for role, own in summary["columns"].items()
        ),
    }
    text = [_wrap(f"{title:<14}", line) for title, line in lines.items()]
    notes = [_wrap("- ", note) for note in summary["notes"]] or ["Nothing looks wrong."]
    return "\n".join([*text, "", *notes])


def _wrap(lead: str, text: str) -> str:
    return textwrap.fill(
        text, 110, initial_indent=lead, subsequent_indent=" " * len(lead), break_on_hyphens=False
    )


def _spread(figures: dict[str, float]) -> str:
    return "{min:,.6g} to {max:,.6g}, mean {mean:,.6g}".format(**figures)


def _numbered(labels: list[str]) -> str:
    return ": " + listing((f"{i} = {text}" for i, text in enumerate(labels)), 20) if labels else ""


def _actions(actions: dict[str, Any] | None) -> str:
    if actions is None:
        return "not logged"
    parts = f", {actions['shape']} a step" if actions["shape"] else ""
    span = "from {min:,.6g} to {max:,.6g}".format(**actions)
    if not actions["discrete"]:
        return f"continuous{parts}, {span}"
    count = f", {actions['count']:,} in all" if actions["count"] else ""
    return f"discrete{parts}{count}" + (_numbered(actions["labels"]) or f", logged {span}")


def _observations(observations: dict[str, Any] | None) -> str:
    if observations is None:
        return "none"
    categories = observations["categories"]
    if observations["states"]:
        return "integer states" + _numbered(next(iter(categories.values()), []))
    one_hot = "".join(f"; one-hot {name} ({listing(labels, 4)})" for name, labels in categories.items())
    return f"float32 features {observations['shape']}{one_hot}"
