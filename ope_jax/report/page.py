"""A report as one HTML page, which loads nothing and runs no script."""

import warnings
from base64 import b64encode
from collections import Counter
from importlib.resources import files
from io import BytesIO
from typing import Any
from xml.etree.ElementTree import Element, tostring

from matplotlib import style

from ope_jax.core.findings import Verdict
from ope_jax.inference.evidence import Evidence
from ope_jax.report import plots
from ope_jax.report.decision import heading, paragraphs
from ope_jax.report.labels import shortened
from ope_jax.report.markup import badge, estimate, tag
from ope_jax.report.tables import candidate_tables, parts_table
from ope_jax.report.text import allowances, gain_title, provenance, size
from ope_jax.report.wording import in_its_terms

TITLE = "Off-policy evaluation"
LONGEST_NAME = 100
POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
# Text stays text, in the browser's fonts; the salt makes the same report give the same bytes.
SVG = {"svg.fonttype": "none", "svg.hashsalt": "ope-jax", "savefig.dpi": 130}
SECTIONS = {
    "estimators": (
        "Estimators side by side",
        "Trusted estimators that disagree point to a poor model or wrong propensities.",
    ),
    "returns": (
        "Distribution of returns",
        "The band holds along the whole curve at once. It uses no model, so its verdict may differ.",
    ),
    "weights": (
        "Importance weights",
        "Weights near 1 use the whole log. A largest weight far from the rest means that few episodes decide.",
    ),
    "ess": ("Effective sample size by step", "About how many episodes inform each step's reward."),
    "convergence": ("Convergence of the Q-model", "Both curves should have levelled off."),
}


def render(evidence: Evidence, summary: dict[str, Any]) -> str:
    sheet = tag("style")
    sheet.text = files("ope_jax.report").joinpath("page.css").read_text("utf-8")
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        Element("meta", {"http-equiv": "Content-Security-Policy", "content": POLICY}),
        Element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", TITLE),
        sheet,
    )
    notes = tag("section", tag("h2", "Notes"), tag("ul", *(tag("li", note) for note in summary["notes"])))
    main = tag(
        "main",
        _decision(summary),
        tag("section", tag("h2", "Metrics and segments"), parts_table(summary)) if summary["parts"] else None,
        tag(
            "section",
            tag("h2", "Estimates"),
            _image("estimates", "Estimates with intervals", evidence, summary),
        ),
        tag("section", tag("h2", "Candidates"), tag("p.hint", _key(summary)), *candidate_tables(summary)),
        notes if summary["notes"] else None,
        *(_plot(name, evidence, summary) for name in SECTIONS if not plots.KINDS[name].obstacle(evidence)),
    )
    page = tag("html", head, tag("body", main), lang="en")
    return f"<!doctype html>\n{tostring(page, 'unicode', method='html')}\n"


def framed(page: str) -> str:
    """For a notebook. A frame keeps the page's styles in, and the notebook's styles and TeX rendering out."""
    size = "width:100%;height:760px;border:1px solid #d5dae1;resize:vertical"
    return tostring(tag("iframe", srcdoc=page, sandbox="", title=TITLE, style=size), "unicode", method="html")


def _decision(summary: dict[str, Any]) -> Element:
    selection, logged, candidates = summary["selection"], summary["logged"], summary["candidates"]
    named = {c["name"]: c for c in candidates}
    chosen, sentences = named.get(selection["recommended"]), [heading(summary, ""), *paragraphs(summary)]
    for name in sorted(named, key=len, reverse=True):  # the table has them in full
        sentences = [each.replace(name, shortened(name, LONGEST_NAME)) for each in sentences]
    tiles = []
    if chosen:
        tiles += [
            _tile(chosen, chosen, "Its value"),
            _tile(chosen["gain"], chosen, f"Its {gain_title(summary)}", signed=True),
        ]
    if logged:
        tiles.append(_tile(logged, logged, "The logging policy's value"))
    counts = Counter(c["verdict"] for c in candidates)
    tally = [tag("span", f"{counts[v]:,} ", badge(v)) for v in map(str, Verdict) if counts[v]]
    several = len({part["reward"] for part in summary["parts"]}) > 1
    return tag(
        "header" + (f".found-{chosen['verdict']}" if chosen else ""),
        tag(
            "p.hint",
            " · ".join([TITLE, f"{len(candidates):,} candidate{'s' * (len(candidates) > 1)}", size(summary)]),
        ),
        tag("p.decision", tag("b", summary["gate"]["reason"])) if summary["gate"] else None,
        tag(
            "h1",
            f"On {summary['reward']}. " * several + sentences[0],
            tag("bdi", shortened(chosen["name"], LONGEST_NAME)) if chosen else None,
        ),
        *(tag("p.decision", each) for each in sentences[1:] if each),
        tag("div.tiles", *tiles) if tiles else None,
        tag("p.tally", *tally),
        tag(
            "p.hint",
            f"A value is the {summary['quantity']}. Brackets hold {100 * summary['confidence']:g}% intervals.",
        ),
        tag("p.hint", f"{allowances(summary)} {provenance(summary)}".strip()),
    )


def _tile(entry: dict[str, Any], judged: dict[str, Any], label: str, signed: bool = False) -> Element:
    footer = tag("p.hint", badge(judged["verdict"]))
    return tag("div", tag("p.hint", label), tag("p", *estimate(entry, signed)), footer)


def _key(summary: dict[str, Any]) -> str:
    unit = summary["unit"]
    paired = f" A gain is paired, {unit} by {unit}; 'beats' also allows for the number of comparisons."
    return "Click a name for every estimator and the diagnostics." + paired * bool(summary["logged"])


def _plot(name: str, evidence: Evidence, summary: dict[str, Any]) -> Element:
    title, hint = SECTIONS[name]
    shown = plots.KINDS[name].usual
    if shown and len(evidence.names) > shown:
        hint += f" Shown for the table's first {shown}."
    title, hint = in_its_terms(evidence, title), in_its_terms(evidence, hint)
    return tag("section", tag("h2", title), tag("p.hint", hint), _image(name, title, evidence, summary))


def _image(name: str, description: str, evidence: Evidence, summary: dict[str, Any]) -> Element:
    image = BytesIO()
    with style.context(["default", SVG]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # the browser has its own fonts
        plots.plot(name, evidence, summary).savefig(image, format="svg", metadata={"Date": None})
    source = f"data:image/svg+xml;base64,{b64encode(image.getvalue()).decode()}"
    return tag("div.scroll", tag("img", src=source, alt=description))
