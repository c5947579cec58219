import subprocess
import sys
from dataclasses import replace
from io import BytesIO

import matplotlib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.text import Text

import ope_jax as ope
from ope_jax.report.drawing import span
from ope_jax.report.labels import labels
from tests.report.samples import AWKWARD, evaluate, report


def marked(ax, markers):
    """{row: x} of the points drawn with those markers."""
    lines = [line for line in ax.lines if line.get_marker() in tuple(markers)]
    return {int(y): x for line in lines for x, y in line.get_xydata()}


def test_estimates_are_drawn_where_the_report_puts_them():
    ax = report("three").plot("estimates", ["medium", "small"]).axes[0]
    small, _, medium = report("three").to_dict()["candidates"]
    assert [text.get_text() for text in ax.texts] == ["medium", "small"]
    assert marked(ax, "oDx") == {0: medium["value"], 1: small["value"]}
    drawn = {tuple(point) for line in ax.lines for point in line.get_xydata()}
    assert {(c[end], row) for row, c in enumerate([medium, small]) for end in ("lower", "upper")} <= drawn


def test_diagnostic_plots_show_the_named_candidate():
    three = report("three")
    medium = three.to_dict()["candidates"][2]
    found = medium["diagnostics"]
    weights = three.plot("weights", "medium").axes[0]
    assert marked(weights, "|") == {0: found["weight_quantiles"]["0.5"]}
    assert marked(weights, "o") == {0: found["max_weight"]}
    assert three.plot("ess", "medium").axes[0].lines[0].get_ydata().tolist() == found["ess_by_step"]
    values = dict(enumerate(e["value"] for e in medium["estimates"].values()))
    assert marked(three.plot("estimators", "medium").axes[0], "oDx") == values


def test_the_thinned_curve_of_returns_follows_the_whole_one():
    found = report("three").distribution("small")
    x, y = report("three").plot("returns", "small").axes[0].lines[0].get_data()
    assert len(x) < len(found.returns) / 3
    assert np.abs(y[np.searchsorted(x, found.returns, "right") - 1] - found.cdf[0]).max() < 0.01


def test_convergence_is_drawn_with_gaps_where_there_is_no_number():
    history = {
        "updates": [0, 50],
        "loss": [[4, 1], [None, None], [5, 2]],
        "value": [[0, 3], [None, None], [0, 7]],
    }
    fitted = ope.Report(replace(report("three").evidence, models={"convergence": history}))
    loss, value = fitted.plot("convergence", ["medium", "greedy"]).axes
    assert loss.lines[0].get_xydata().tolist() == [[0, 5], [50, 2]]
    assert value.lines[0].get_ydata().tolist() == [0, 7]
    assert np.isnan(value.lines[1].get_ydata()).all()
    assert "Convergence of the Q-model" in fitted.to_html()


@pytest.mark.parametrize("kind", ["estimates", "estimators", "returns", "weights", "ess"])
def test_names_stay_text(kind):
    names = AWKWARD[2:4]
    figure = report("awkward").plot(kind, names)
    figure.savefig(BytesIO(), dpi=30)  # as mathtext, the first name would raise
    with matplotlib.rc_context({"text.usetex": True}):
        texts = [t for t in report("awkward").plot(kind, names).findobj(Text) if t.get_text() in names]
    assert {text.get_text() for text in texts} == set(names)
    assert not any(text.get_usetex() for text in texts)


def test_a_wild_unreliable_interval_does_not_squash_the_trusted_ones():
    trusted = {"value": 1.5, "lower": 1, "upper": 2, "verdict": "reliable"}
    low, high = span([trusted, {"value": 1e300, "lower": None, "upper": 1e308, "verdict": "unreliable"}])
    assert 0 < low < 1 and 2 < high < 5


@given(st.lists(st.text("abW/\n", max_size=60), min_size=1, max_size=6, unique=True), st.text(max_size=50))
def test_labels_are_short_and_distinct(names, shared):
    short = labels([shared + name + shared for name in names])
    assert len(set(short)) == len(names)
    assert all(len(label) <= 40 and label.isprintable() for label in short)


def test_a_sweep_keeps_the_part_of_its_names_that_differs():
    short = labels([f"runs/march/second-sweep/lr={rate}/checkpoints/final.msgpack" for rate in (3, 10)])
    assert short == ["…/lr=3/che…", "…/lr=10/che…"]


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("three", ["estimate"], "did you mean 'estimates'"),
        ("three", ["ess", "smal"], "did you mean 'small'"),
        ("three", ["ess", []], "candidates is empty"),
        ("three", ["convergence"], "no Q-network"),
        ("no weights", ["weights"], "no propensities"),
        ("continuing", ["returns"], "continuing value"),
        ("many", ["estimators", [f"candidate {k}" for k in range(41)]], "holds 40 candidates"),
    ],
)
def test_what_cannot_be_plotted_is_refused(name, arguments, message):
    with pytest.raises(ope.InputError, match=message):
        report(name).plot(*arguments)


def test_a_notebook_can_show_a_plot_without_pyplot():
    assert evaluate([0.1], 20, q=None).plot()._repr_png_().startswith(b"\x89PNG")


def test_matplotlib_loads_only_for_drawing():
    code = "import sys, ope_jax; ope_jax.Report; print('matplotlib' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
