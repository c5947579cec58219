"""The page's table of candidates. A row opens to show every estimator and the diagnostics."""

from collections.abc import Callable
from typing import Any
from xml.etree.ElementTree import Element

from ope_jax.report.markup import Child, badge, estimate, tag
from ope_jax.report.ranking import leading, ranked
from ope_jax.report.text import ends, estimator_label, gain_title, outward

VISIBLE = 30  # rows before the fold
DETAILED = 50  # rows that open; the rest have their headline and reasons

Entry = dict[str, Any]


def candidate_tables(summary: dict[str, Any]) -> list[Element]:
    candidates = [summary["candidates"][k] for k in ranked(summary)]
    selection, logged = summary["selection"], summary["logged"]
    marks = {
        "recommended": {selection["recommended"]},
        f"beats {summary['against'] or 'the log'}": set(selection["better_than_logged"]),
        "shortlist": set(selection["shortlist"] if len(candidates) > 1 else ())
        - set(selection["contenders"]),
        "could be best": set(selection["contenders"] if len(candidates) > 1 else ()),
    }
    title, compared = gain_title(summary), bool(logged or summary["against"])
    titles = [
        "Value",
        *[title[0].upper() + title[1:]] * compared,
        *["Guaranteed"] * ("guaranteed" in candidates[0]),
        "ESS",
    ]
    rows = [
        _candidate(
            c,
            [mark for mark, names in marks.items() if c["name"] in names],
            compared,
            place < DETAILED,
            summary["unit"],
        )
        for place, c in enumerate(candidates)
    ]

    def table(bodies: list[Element]) -> Element:
        head = tag(
            "tr",
            tag("th", "Candidate"),
            tag("th", "Verdict"),
            *(tag("th.n", t) for t in titles),
            tag("th", "By"),
        )
        return tag(
            "div.scroll", tag("table.candidates" + ".many" * (len(rows) > 8), tag("thead", head), *bodies)
        )

    baseline = [_baseline(logged, len(titles))] if logged else []
    tables = [table([*baseline, *rows[:VISIBLE]])]
    if len(rows) > VISIBLE:
        cut = f"The first {DETAILED} candidates open; the JSON report has every figure for all of them."
        more = tag("summary", f"{len(rows) - VISIBLE:,} more")
        tables.append(
            tag(
                "details.rest",
                more,
                tag("p.hint", cut) if len(rows) > DETAILED else None,
                table(rows[VISIBLE:]),
            )
        )
    return tables


def parts_table(summary: dict[str, Any]) -> Element:
    """The leading candidates, in each metric and segment."""
    titles = (tag("th.n", title) for title in (f"{summary['unit'].title()}s", "Value", "Gain"))
    head = tag(
        "tr",
        *(tag("th", t) for t in ("Candidate", "Metric", summary["by"] or "Segment", "Decision")),
        *titles,
    )
    rows = [
        tag(
            "tr",
            tag("td", tag("bdi", (c := part["candidates"][k])["name"])),
            tag("td", part["reward"], " (lower is better)" * part["minimize"]),
            tag("td", part["segment"] or "(all)"),
            tag("td", c["decision"], " ", badge(c["verdict"])),
            tag("td.n", f"{part['episodes']:,}"),
            tag("td.n", *estimate(c)),
            tag("td.n", *estimate(c["gain"], signed=True)),
        )
        for k in leading(summary, summary["gate"])
        for part in summary["parts"]
    ]
    return tag("div.scroll", tag("table.candidates", tag("thead", head), tag("tbody", *rows)))


def _baseline(logged: Entry, span: int) -> Element:
    cells = (
        tag("td", "The logging policy"),
        tag("td", badge(logged["verdict"])),
        tag("td.n", *estimate(logged)),
    )
    return tag("tbody.baseline", tag("tr", *cells, tag("td", colspan=str(span))))


def _candidate(c: Entry, marks: list[str], compared: bool, detailed: bool, unit: str) -> Element:
    name = [
        tag("bdi", c["name"]),
        *(tag("span.mark", mark) for mark in marks[: 1 if "recommended" in marks else None]),
    ]
    cells = [
        tag("td.name", tag("details", tag("summary", *name))) if detailed else tag("td.name", *name),
        tag("td", badge(c["verdict"])),
        tag("td.n", *estimate(c)),
        *([tag("td.n", *estimate(c["gain"], signed=True))] if compared else []),
        *([tag("td.n", _ends(c["guaranteed"], outward))] if "guaranteed" in c else []),
        tag("td.n", "-" if c["ess"] is None else f"{c['ess']:,.{int(c['ess'] < 10)}f}"),
        tag("td", estimator_label(c), *(tag("span.mark", each) for each in c["rests_on"])),
    ]
    more = [f"It would take at least {c['more_episodes']:,} more {unit}s."] if c["more_episodes"] else []
    why, across = " ".join([*c["reasons"], *more]), str(len(cells))
    return tag(
        "tbody",
        tag("tr", *cells),
        tag("tr.why", tag("td", tag("p", why), colspan=across)) if why else None,
        tag("tr.more", tag("td", tag("div", _estimators(c), _diagnostics(c)), colspan=across))
        if detailed
        else None,
    )


def _estimators(c: Entry) -> Element:
    drawn = any("bootstrap" in e for e in c["estimates"].values())
    methods = {"percentile": "Bootstrap percentile", "bca": "Bootstrap BCa"} if drawn else {}
    titles = (tag("th.n", title) for title in ("Value", *methods.values()))
    rows = [tag("tr", tag("th", "Estimator"), tag("th", "Verdict"), *titles, tag("th", "Why"))]
    told = dict.fromkeys(c["reasons"], "the headline")
    for name, e in c["estimates"].items():
        bootstrap = e.get("bootstrap", {})
        why = [reason for reason in e["reasons"] if reason not in told]
        why += [f"As for {other}." for other in dict.fromkeys(told[r] for r in e["reasons"] if r in told)]
        told = dict.fromkeys(e["reasons"], name) | told
        if bootstrap.get("empty"):
            why.append(f"{bootstrap['empty']:,} resamples had no weight.")
        intervals = (tag("td.n", _ends(bootstrap.get(method))) for method in methods)
        cells = tag("td", name), tag("td", badge(e["verdict"])), tag("td.n", *estimate(e)), *intervals
        rows.append(
            tag("tr", *cells, tag("td.hint", "The headline." if name == c["estimator"] else " ".join(why)))
        )
    return tag("table", *rows)


def _diagnostics(c: Entry) -> Element:
    found, guaranteed = c["diagnostics"], c.get("guaranteed", {})

    def figure(key: str, form: str) -> str:
        return "-" if found.get(key) is None else format(found[key], form)

    def probe(key: str) -> str:
        value, stderr = (found.get(key, {}).get(part) for part in ("value", "stderr"))
        return "-" if value is None or stderr is None else f"{value:.2g} (standard error {stderr:.2g})"

    facts = {
        "Interval for all candidates at once": _ends(c["simultaneous"]),
        "Empirical Bernstein bounds": _ends(guaranteed.get("bernstein"), outward),
        "Hoeffding bounds": _ends(guaranteed.get("hoeffding"), outward),
        "Mean weight": figure("mean_weight", ".3g"),
        "Largest weight": figure("max_weight", ".3g"),
        "Its share of all weight": figure("max_weight_share", ".2%"),
        "Share that leaves the log's actions": figure("uncovered", ".2%"),
        "Step ratios' excess over 1": probe("excess_ratio"),
        "wdr less dm": probe("model_gap"),
    }
    shown: list[Child] = [
        tag("div", tag("dt", k), tag("dd", text)) for k, text in facts.items() if text != "-"
    ]
    return tag("dl", *shown)


def _ends(entry: Entry | None, form: Callable[[Entry], str] = ends) -> str:
    return "-" if not entry or (entry["lower"] is None and entry["upper"] is None) else form(entry)
