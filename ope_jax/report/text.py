"""A report as a table for a terminal."""

import math
import re
import textwrap
from collections.abc import Mapping, Sequence
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from typing import Any

from ope_jax.core.errors import printable
from ope_jax.report.decision import heading, listing, paragraphs
from ope_jax.report.ranking import leading

WIDTH = 110
HELD_OUT = "Candidates must not have been trained or tuned on this log, or they look better than they are."
FEATURES = 12  # named in words
EXPLAINED = 6  # distinct reasons printed; `to_dict` has every one


def numbers(entry: dict[str, Any]) -> tuple[str, str]:
    """A value and its interval, with the digits that the interval's width supports."""
    if entry.get("value") is None:
        return "-", "-"
    return _number(entry["value"], entry), ends(entry)


def ends(entry: dict[str, Any]) -> str:
    lower, upper = ("inf" if entry[key] is None else _number(entry[key], entry) for key in ("lower", "upper"))
    return f"[{'-' if entry['lower'] is None else ''}{lower}, {upper}]"


def outward(entry: dict[str, Any]) -> str:
    """Guaranteed ends, each to three figures of its own or more, and rounded so that they still hold."""
    lower, upper = (
        sign * math.inf if entry[key] is None else entry[key] for sign, key in ((-1, "lower"), (1, "upper"))
    )

    def rounded(x: float, way: str) -> str:
        ratio = abs(x) / (upper - lower) if upper > lower and math.isfinite(x) else 0
        figures = 3 + math.ceil(math.log10(max(ratio, 1)))
        return f"{float(Context(figures, way).create_decimal(repr(x))):z.15g}"

    return f"[{rounded(lower, ROUND_FLOOR)}, {rounded(upper, ROUND_CEILING)}]"


def provenance(summary: dict[str, Any]) -> str:
    """What the report was made from, and by."""
    named = {
        "Log": summary["log"],
        "Reward": ", ".join(dict.fromkeys(part["reward"] for part in summary["parts"])) or summary["reward"],
        "Features": ", ".join(summary["features"][:FEATURES]),
    }
    if (more := len(summary["features"]) - FEATURES) > 0:
        named["Features"] += f" and {more:,} more"
    if summary["reward"] and not summary["features"]:
        named["Features"] = "none"
    parts = [f"{title}: {text}." for title, text in named.items() if text]
    return " ".join([*parts, f"By ope-jax {summary['version']}.", HELD_OUT])


def _number(x: float, entry: dict[str, Any]) -> str:
    lower, upper = entry["lower"], entry["upper"]
    if lower is None or upper is None or not 1e-7 * max(abs(x), 1) < upper - lower < 1e7 or abs(x) > 1e9:
        return f"{x:.4g}"
    return f"{x:z.{max(0, 1 - math.floor(math.log10((upper - lower) / 4)))}f}"


def size(summary: dict[str, Any]) -> str:
    rows = summary["unit"] == "row"
    return (
        f"{summary['steps']:,} rows"
        if rows
        else f"{summary['episodes']:,} episodes, {summary['steps']:,} steps"
    )


def gain_title(summary: dict[str, Any]) -> str:
    return (
        f"{'fall from' if summary['minimize'] else 'gain over'} {printable(summary['against'] or 'the log')}"
    )


def allowances(summary: dict[str, Any]) -> str:
    """What the decisions allow for, beyond the number of candidates."""
    looks = (
        "The intervals hold at every look, as long as rows are only added to the log. " * summary["anytime"]
    )
    many = (
        f"Decisions allow for all {len(summary['parts']):,} pairs of a metric and a segment or the whole log."
    )
    return (looks + many * bool(summary["parts"])).strip()


def render(summary: dict[str, Any], truth: Sequence[float] | None = None) -> str:
    parts = summary["parts"] or [summary]
    wholes, sections = [each for each in parts if each["segment"] is None], []
    for whole in wholes:
        first, second = paragraphs(whole)
        segments = [each for each in parts if each["reward"] == whole["reward"] and each is not whole]
        sections += [
            [*_wrapped(f"On {whole['reward']}. " * (len(wholes) > 1) + heading(whole)), *_wrapped(first)],
            _wrapped(second),
            [
                *_wrapped(f"{size(whole)}. Value: {whole['quantity']}."),
                *_table(whole, truth if whole is wholes[0] else None),
            ],
            _explanations(whole),
            _segments(whole, segments, summary["gate"]),
        ]
    notes = dict.fromkeys(note for whole in wholes for note in whole["notes"])
    sections = [
        _wrapped(summary["gate"]["reason"]) if summary["gate"] else [],
        *sections,
        _wrapped(" ".join(filter(None, [next(filter(None, map(_alone, parts)), ""), allowances(summary)]))),
        [line for note in notes for line in _wrapped(f"Note: {note}", "  ")],
        _wrapped(provenance(summary)),
    ]
    return "\n\n".join("\n".join(map(printable, lines)) for lines in sections if lines)


def _segments(whole: dict[str, Any], parts: list[dict[str, Any]], gate: dict[str, Any] | None) -> list[str]:
    if not parts:
        return []
    rows = [(part, part["candidates"][k]) for k in leading(whole, gate) for part in parts]
    columns = {
        "candidate": [printable(c["name"]) for _, c in rows],
        printable(whole["by"]) + " ": [printable(part["segment"]) for part, _ in rows],
        f"{whole['unit']}s": [f"{part['episodes']:,}" for part, _ in rows],
        "value": [" ".join(dict.fromkeys(numbers(c))) for _, c in rows],
        gain_title(whole): [_gain(c["gain"]) for _, c in rows],
        "verdict": [c["verdict"] for _, c in rows],
        "decision": [c["decision"] for _, c in rows],
    }
    more = ["The frame and the JSON have every candidate."] * (
        len(rows) < len(parts) * len(whole["candidates"])
    )
    return [*_aligned(columns, list(columns)[:2]), *more]


def _wrapped(text: str, indent: str = "") -> list[str]:
    return textwrap.wrap(text, WIDTH, subsequent_indent=indent, break_on_hyphens=False)


def _alone(summary: dict[str, Any]) -> str:
    """Why a gain may look shown, and not be."""
    better = summary["selection"]["better_than_logged"]
    if not any((c["gain"]["lower"] or 0) > 0 and c["name"] not in better for c in summary["candidates"]):
        return ""
    return (
        "A gain's interval is for that candidate alone. To be shown better, it must also allow for the number of "
        f"comparisons, and rest on at least 4 {summary['unit']}s."
    )


def _table(summary: dict[str, Any], truth: Sequence[float] | None) -> list[str]:
    candidates = summary["candidates"]
    entries = [
        *candidates,
        *([{"name": "(logging policy)", **summary["logged"]}] if summary["logged"] else []),
    ]
    values, intervals = zip(*map(numbers, entries), strict=True)
    columns = {
        "candidate": [printable(entry["name"]) for entry in entries],
        "value": values,
        f"{100 * summary['confidence']:g}% interval": intervals,
        "true value": []
        if truth is None
        else [_number(float(x), c) for x, c in zip(truth, candidates, strict=True)],
        gain_title(summary): [_gain(c["gain"]) for c in candidates]
        * any(c["gain"]["value"] is not None for c in candidates),
        "guaranteed": [outward(c["guaranteed"]) for c in candidates if "guaranteed" in c],
        "verdict": [entry["verdict"] for entry in entries],
        "ESS": ["-" if c["ess"] is None else f"{c['ess']:,.{int(c['ess'] < 10)}f}" for c in candidates],
        "by": [estimator_label(c) for c in candidates],
        "rests on": [", ".join(c["rests_on"]) for c in candidates] * any(c["rests_on"] for c in candidates),
    }
    return ["", *_aligned(columns, ["candidate", "by", "rests on"])]


def _aligned(columns: Mapping[str, Sequence[str]], left: list[str]) -> list[str]:
    """Columns with no cells are left out."""
    aligned, rows = [], max(map(len, columns.values()))
    for title, cells in columns.items():
        if cells:
            cells = [title, *cells, *[""] * (rows - len(cells))]
            pad = str.ljust if title in (*left, "verdict", "decision") else str.rjust
            aligned.append(list(map(pad, cells, [max(map(len, cells))] * len(cells))))
    return ["  ".join(row).rstrip() for row in zip(*aligned, strict=True)]


def _gain(entry: dict[str, Any]) -> str:
    value, interval = numbers(entry)
    return "-" if entry["value"] is None else f"{'+' * (entry['value'] > 0)}{value} {interval}"


def estimator_label(candidate: dict[str, Any]) -> str:
    used = candidate["estimates"][candidate["estimator"]].get("used")
    return f"{candidate['estimator']} ({'+'.join(used)})" if used else candidate["estimator"]


def _explanations(summary: dict[str, Any]) -> list[str]:
    """Candidates whose reasons differ only in their figures share one paragraph, with the first one's."""
    groups: dict[str, list[dict[str, Any]]] = {}
    for candidate in summary["candidates"]:
        if candidate["reasons"]:
            kind = re.sub(
                r"[-+]?\d[\d.,]*(e[-+]?\d+)?", "", " ".join([candidate["verdict"], *candidate["reasons"][:2]])
            )
            groups.setdefault(kind, []).append(candidate)
    lines = []
    for first, *others in list(groups.values())[:EXPLAINED]:
        more = (
            f" It would take at least {first['more_episodes']:,} more {summary['unit']}s."
            if first["more_episodes"]
            else ""
        )
        alike = f" Likewise {listing([other['name'] for other in others])}." if others else ""
        lines += _wrapped(
            f"{first['name']} ({first['verdict']}): {' '.join(first['reasons'][:2])}{more}{alike}", "  "
        )
    return lines + ["Reasons for the rest are in the JSON and HTML reports."] * (len(groups) > EXPLAINED)
