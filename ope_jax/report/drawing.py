"""What the plots share: figures, names as plain text, and rows of intervals."""

from collections.abc import Sequence
from io import BytesIO
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator
from matplotlib.transforms import offset_copy

from ope_jax.report.ranking import TRUSTED

Entry = dict[str, Any]  # value, lower, upper and verdict

WIDTH = 10.0  # inches
NAMED = 40  # more rows than this are drawn without names
INK, MUTED, GRID = "#1c2430", "#5b6675", "#e6e9ee"
# Shape repeats what colour says, for print and for colour-blind readers.
MARKS = {"reliable": ("#17795e", "o"), "caution": ("#c77c02", "D"), "unreliable": ("#c4574e", "x")}
LINES = ("#2563b8", "#d9730d", "#17795e", "#a347ba", "#c23b5a", "#6b7280")
# Whatever the user's settings, a name is neither mathtext nor TeX.
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False, "fontsize": 9}


class Plot(Figure):
    """A figure that a notebook shows even though pyplot has never been imported."""

    def _repr_png_(self) -> bytes:
        image = BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


def panels(count: int, height: float, share: bool = False) -> tuple[Figure, list[Axes]]:
    """`count` axes, three abreast, each `height` inches high."""
    columns = 2 if count == 4 else min(count, 3)
    rows = -(-count // columns)
    layout = ConstrainedLayoutEngine(w_pad=0.08, wspace=0.05, hspace=0.05)
    figure = Plot((WIDTH, 0.8 + rows * height), layout=layout, facecolor="white")
    axes: list[Axes] = []
    for place in range(count):
        ax = figure.add_subplot(rows, columns, place + 1, sharex=axes[0] if share and axes else None)
        ax.set(facecolor="white", axisbelow=True)
        ax.spines[["top", "right", "left"]].set_visible(False)
        ax.spines["bottom"].set_color(MUTED)
        ax.tick_params(length=0, labelsize=9, labelcolor=MUTED)
        ax.grid(color=GRID)
        ax.xaxis.set_major_locator(MaxNLocator(8 if columns == 1 else 5, steps=[1, 2, 5, 10]))
        ax.ticklabel_format(useOffset=False)
        for axis in (ax.xaxis, ax.yaxis):
            axis.label.set(color=MUTED, **PLAIN)
        axes.append(ax)
    return figure, axes


def title(ax: Axes, text: str) -> None:
    ax.set_title(text, loc="left", color=INK, **PLAIN)


def legend(figure: Figure, keys: Sequence[tuple[str, dict[str, Any]]]) -> None:
    """`keys` are labels, each with the style of its line."""
    if not keys:
        return
    handles = [Line2D([], [], **style) for _, style in keys]
    columns = 3 if max(len(label) for label, _ in keys) > 20 else 6
    # Labels go in afterwards: some versions of matplotlib drop those that start with an underscore.
    box = figure.legend(handles, ["-"] * len(keys), loc="outside upper right", ncols=columns, frameon=False)
    for text, (label, _) in zip(box.get_texts(), keys, strict=True):
        text.set(text=label, color=INK, **PLAIN)


def verdict_keys(entries: Sequence[Entry]) -> list[tuple[str, dict[str, Any]]]:
    present = {entry["verdict"] for entry in entries}
    return [(v, {"color": c, "marker": m, "markersize": 5}) for v, (c, m) in MARKS.items() if v in present]


def powers_of_ten() -> FuncFormatter:
    return FuncFormatter(lambda x, _: f"{x:,.10g}" if 1e-4 <= x < 1e7 else f"{x:.3g}")


def rows_height(count: int) -> float:
    return 0.3 + 0.22 * count if count <= NAMED else 4.0


def label_rows(ax: Axes, names: Sequence[str]) -> None:
    """Row 0 is at the top."""
    margin = max(0.6, len(names) / 80)
    ax.set(yticks=[], ylim=(len(names) - 1 + margin, -margin))
    if len(names) > NAMED:
        ax.set_ylabel(f"{len(names):,} candidates")
        ax.set_rasterization_zorder(2.2)  # in a vector file, so many marks are far smaller as one picture
        return
    beside = offset_copy(ax.get_yaxis_transform(), ax.figure, x=-7, units="points")  # type: ignore[arg-type]
    for row, name in enumerate(names):
        ax.text(0, row, name, ha="right", va="center", transform=beside, color=INK, **PLAIN)


def remark(ax: Axes, row: int, text: str, count: int) -> None:
    if count <= NAMED:
        ax.text(0.01, row, text, va="center", transform=ax.get_yaxis_transform(), color=MUTED, **PLAIN)


def span(entries: Sequence[Entry], headline: Entry | None = None) -> tuple[float, float]:
    """Room for `headline` and every trusted interval, and for as much of the others as does not squash those."""

    def extent(chosen: Sequence[Entry]) -> list[float]:
        found = [e[key] for e in chosen for key in ("value", "lower", "upper") if e[key] is not None]
        return np.clip([min(found), max(found)], -1e300, 1e300).tolist() if found else []

    low, high = extent(entries) or (0.0, 1.0)
    core = extent([entry for entry in entries if entry["verdict"] in TRUSTED or entry is headline])
    if core and (room := core[1] - core[0]) > 0:
        low, high = max(low, core[0] - 2 * room), min(high, core[1] + 2 * room)
    size = max(abs(low), abs(high))
    pad = 0.04 * (high - low) if high - low > 1e-6 * size else 0.1 * size or 1.0
    return low - pad, high + pad


def interval_rows(ax: Axes, entries: Sequence[Entry], limits: tuple[float, float]) -> None:
    """An arrowhead ends an interval that leaves the plot."""
    ax.set_xlim(limits)
    thick, alpha, size = (1.8, 1.0, 5.0) if len(entries) <= NAMED else (0.7, 0.35, 1.6)
    value, lower, upper = (np.array([e[key] for e in entries], float) for key in ("value", "lower", "upper"))
    lower, upper = np.where(np.isnan(lower), -np.inf, lower), np.where(np.isnan(upper), np.inf, upper)
    verdicts = np.array([entry["verdict"] for entry in entries])
    for verdict, (colour, marker) in MARKS.items():
        rows = np.flatnonzero((verdicts == verdict) & ~np.isnan(value))
        segments(
            ax,
            rows,
            lower[rows].clip(*limits),
            upper[rows].clip(*limits),
            color=colour,
            linewidth=thick,
            alpha=alpha,
        )
        inside = rows[(value[rows] >= limits[0]) & (value[rows] <= limits[1])]
        dots(ax, value[inside], inside, marker, color=colour, markersize=size)
        for edge, head, beyond in zip(limits, "<>", (lower < limits[0], upper > limits[1]), strict=True):
            dots(
                ax, np.full(beyond[rows].sum(), edge), rows[beyond[rows]], head, color=colour, markersize=size
            )
    for row in np.flatnonzero(np.isnan(value)).tolist():
        remark(ax, row, f"no number: {verdicts[row].replace('_', ' ')}", len(entries))


def segments(ax: Axes, rows: np.ndarray, left: np.ndarray, right: np.ndarray, **style: Any) -> None:
    """Horizontal bars, as one broken line: far quicker to draw, and smaller to save, than one line each."""
    if len(rows):
        x = np.column_stack([left, right, np.full(len(rows), np.nan)]).ravel()
        ax.plot(x, np.repeat(rows, 3), solid_capstyle="butt", snap=False, **style)


def dots(ax: Axes, x: np.ndarray, rows: np.ndarray, marker: str, **style: Any) -> None:
    if len(rows):
        ax.plot(x, rows, marker=marker, linestyle="", clip_on=False, in_layout=False, **style)
