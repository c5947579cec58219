"""The plots. Each is drawn once here, for Python and for the page alike."""

from collections.abc import Callable, Sequence
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator, PercentFormatter

from ope_jax.core.errors import InputError, suggest
from ope_jax.core.findings import Verdict
from ope_jax.inference.evidence import Evidence
from ope_jax.report import drawing, returns
from ope_jax.report.drawing import INK, LINES, MARKS, MUTED, Entry, legend, panels
from ope_jax.report.labels import labels
from ope_jax.report.ranking import ranked

LEADING = 6  # candidates in a plot that gives each a panel or a colour
POINTS = 120  # on a curve
WEIGHT_RANGE = 1e-6, 1e12


class Subject(NamedTuple):
    evidence: Evidence
    summary: dict[str, Any]
    rows: Sequence[int]
    labels: list[str]  # one for each of `rows`

    @property
    def candidates(self) -> list[Entry]:
        return [self.summary["candidates"][k] for k in self.rows]

    @property
    def level(self) -> str:
        return f"{100 * self.evidence.confidence:g}%"


def _estimates(subject: Subject) -> Figure:
    candidates, logged = subject.candidates, subject.summary["logged"]
    figure, (ax,) = panels(1, drawing.rows_height(len(candidates)))
    limits = drawing.span([*candidates, logged] if logged else candidates)
    drawing.interval_rows(ax, candidates, limits)
    drawing.label_rows(ax, subject.labels)
    ax.set_xlabel(f"Value, with its {subject.level} interval")
    keys = drawing.verdict_keys(candidates)
    if logged and logged["value"] is not None:
        style: dict[str, Any] = {"color": MUTED, "linestyle": "--", "linewidth": 1}
        ends = [
            edge if logged[end] is None else logged[end]
            for end, edge in zip(("lower", "upper"), limits, strict=True)
        ]
        ax.axvspan(ends[0], ends[1], color=MUTED, alpha=0.12, linewidth=0)
        ax.axvline(logged["value"], zorder=3, **style)
        keys.append(("logging policy", style))
    legend(figure, keys)
    return figure


def _estimators(subject: Subject) -> Figure:
    candidates, names = subject.candidates, list(subject.evidence.estimates.value)
    figure, axes = panels(len(candidates), 0.5 + 0.19 * len(names))
    for ax, label, candidate in zip(axes, subject.labels, candidates, strict=True):
        entries = list(candidate["estimates"].values())
        drawing.interval_rows(
            ax, entries, drawing.span(entries, candidate["estimates"][candidate["estimator"]])
        )
        drawing.label_rows(ax, names)
        drawing.title(ax, label)
        row = names.index(candidate["estimator"])
        ax.axhspan(row - 0.5, row + 0.5, color=MUTED, alpha=0.1, linewidth=0)
    figure.supxlabel(
        f"Value, with its {subject.level} interval; the headline is shaded", color=MUTED, **drawing.PLAIN
    )
    legend(figure, drawing.verdict_keys([e for c in candidates for e in c["estimates"].values()]))
    return figure


def _weights(subject: Subject) -> Figure:
    candidates, count = subject.candidates, len(subject.rows)
    figure, (ax,) = panels(1, drawing.rows_height(count))
    found = [c["diagnostics"] for c in candidates]
    levels = ("0.05", "0.25", "0.5", "0.75", "0.95")
    table = np.array([[*map(d["weight_quantiles"].get, levels), d["max_weight"]] for d in found], float)
    positive = np.append(table[table > 0], 1).clip(*WEIGHT_RANGE)
    low, high = min(positive.min() / 2, 0.08), max(positive.max() * 2, 12)
    ax.set(
        xscale="log",
        xlim=(low, high),
        xlabel="An episode's last weight; one off the scale, such as 0, sits at the edge",
    )
    ax.xaxis.set(major_formatter=drawing.powers_of_ten(), minor_locator=NullLocator())
    ax.axvline(1, color=MUTED, linewidth=1, zorder=1)
    rows, x = np.arange(count), table.clip(low, high).T
    thin, thick = {"color": LINES[0], "linewidth": 1.2}, {"color": LINES[0], "linewidth": 7, "alpha": 0.55}
    median, largest = {"color": INK, "markersize": 9}, {"color": LINES[1], "markersize": 5}
    drawing.segments(ax, rows, x[0], x[4], **thin)
    drawing.segments(ax, rows, x[1], x[3], **thick)
    drawing.dots(ax, x[2], rows, "|", **median)
    drawing.dots(ax, x[5], rows, "o", **largest)
    drawing.label_rows(ax, subject.labels)
    for row in np.flatnonzero(np.isnan(x[2])).tolist():
        drawing.remark(ax, row, "no finite weights", count)
    keys = [
        ("5% to 95%", thin),
        ("middle half", thick),
        ("median", {**median, "marker": "|", "linestyle": ""}),
        ("largest", {**largest, "marker": "o", "linestyle": ""}),
    ]
    legend(figure, keys)
    return figure


def _ess(subject: Subject) -> Figure:
    figure, (ax,) = panels(1, 2.6)
    sizes = np.array([c["diagnostics"]["ess_by_step"] for c in subject.candidates], float)
    ax.set(
        yscale="log",
        ylim=(0.7, 1.5 * subject.evidence.episodes),
        xlabel="Step",
        ylabel="Effective sample size",
    )
    ax.yaxis.set(major_formatter=drawing.powers_of_ten(), minor_locator=NullLocator())
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    _curves(ax, np.arange(sizes.shape[1]), sizes)
    legend(figure, _line_keys(subject))
    return figure


def _convergence(subject: Subject) -> Figure:
    history = subject.summary["models"]["convergence"]
    figure, axes = panels(2, 2.4)
    for ax, key, label in zip(
        axes, ("loss", "value"), ("Held-out loss", "Value at held-out starts"), strict=True
    ):
        _curves(ax, np.array(history["updates"]), np.array([history[key][k] for k in subject.rows], float))
        ax.set(xlabel="Updates", ylabel=label)
    legend(figure, _line_keys(subject))
    return figure


def _returns(subject: Subject) -> Figure:
    found = returns.distribution(subject.evidence, subject.rows)
    figure, axes = panels(len(subject.rows), 1.9, share=True)
    lower, upper, last = found.lower, found.upper, len(found.returns) - 1
    ends = [{"value": x, "lower": None, "upper": None, "verdict": ""} for x in found.returns[[0, -1]]]
    left, right = drawing.span(ends)
    for k, ax in enumerate(axes):
        verdict = str(Verdict(found.verdict[k]))
        drawing.title(ax, subject.labels[k])
        ax.text(0.03, 0.88, verdict.replace("_", " "), transform=ax.transAxes, color=INK, **drawing.PLAIN)
        ax.set(xlim=(left, right), ylim=(-0.03, 1.03), yticks=[0, 0.5, 1])
        ax.yaxis.set_major_formatter(PercentFormatter(1))
        if verdict not in MARKS:
            continue
        # Keeping both sides of each rise leaves the thinned curve within 1 / POINTS of the whole one.
        rises = np.searchsorted(found.cdf[k], np.linspace(0, 1, POINTS)).clip(0, last)
        kept = np.unique(np.concatenate([rises, (rises - 1).clip(0), [last]]))
        x, colour = np.r_[left, found.returns[kept], right], MARKS[verdict][0]
        cdf, low, high = (
            np.r_[start, y[k, kept], y[k, -1]]
            for start, y in ((0, found.cdf), (0, lower), (found.margin[k], upper))
        )
        ax.fill_between(x, low, high, step="post", color=colour, alpha=0.18, linewidth=0)
        ax.step(x, cdf, where="post", color=colour, linewidth=1.4)
    label = f"Chance of at most this discounted return, with its {subject.level} band"
    figure.supxlabel("\n".join([label, *found.notes]), color=MUTED, **drawing.PLAIN)
    return figure


def _line_styles(count: int) -> list[dict[str, Any]]:
    dashes = ((colour, dash) for dash in cycle(("-", "--", ":", "-.")) for colour in LINES)
    return [
        {"color": colour, "linestyle": dash} for _, (colour, dash) in zip(range(count), dashes, strict=False)
    ]


def _line_keys(subject: Subject) -> list[tuple[str, dict[str, Any]]]:
    return list(zip(subject.labels, _line_styles(len(subject.rows)), strict=True))


def _curves(ax: Axes, x: np.ndarray, curves: np.ndarray) -> None:
    for y, style in zip(curves, _line_styles(len(curves)), strict=True):
        ax.plot(x, y, linewidth=1.4, marker="o" if len(x) < 8 else "", markersize=4, **style)


def _no_weights(evidence: Evidence) -> str | None:
    return None if evidence.weights else "There are no weights to plot: this log has no propensities."


def _no_network(evidence: Evidence) -> str | None:
    return (
        None
        if "convergence" in evidence.models
        else "There is no convergence to plot: no Q-network was fitted."
    )


class PlotKind(NamedTuple):
    draw: Callable[[Subject], Figure]
    obstacle: Callable[[Evidence], str | None] = lambda _: None
    usual: int | None = LEADING  # candidates shown unless some are named; None for all
    most: float = drawing.NAMED


KINDS = {
    "estimates": PlotKind(_estimates, usual=None, most=np.inf),
    "estimators": PlotKind(_estimators),
    "returns": PlotKind(_returns, returns.obstacle),
    "weights": PlotKind(_weights, _no_weights, usual=30),
    "ess": PlotKind(_ess, _no_weights),
    "convergence": PlotKind(_convergence, _no_network),
}


def plot(name: str, evidence: Evidence, summary: dict[str, Any], rows: Sequence[int] | None = None) -> Figure:
    """Without `rows`: every candidate if there is room, or else the leading ones."""
    if name not in KINDS:
        raise InputError(f"There is no plot {name!r}: {suggest(str(name), KINDS)}")
    kind = KINDS[name]
    if reason := kind.obstacle(evidence):
        raise InputError(reason)
    if rows is None:
        rows = ranked(summary)[: kind.usual]
    if len(rows) > kind.most:
        raise InputError(f"The plot {name!r} holds {kind.most} candidates, not {len(rows):,}. Name fewer.")
    short = labels(evidence.names)
    return kind.draw(Subject(evidence, summary, rows, [short[k] for k in rows]))
