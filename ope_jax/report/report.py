"""What `evaluate` returns."""

import json
from collections.abc import Iterable, Sequence
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from ope_jax.core.errors import InputError, optional, suggest
from ope_jax.inference.evidence import Evidence
from ope_jax.inference.planning import episodes_to_separate
from ope_jax.inference.selection import Selection
from ope_jax.report import returns, text
from ope_jax.report.files import write_whole
from ope_jax.report.gate import gate
from ope_jax.report.summary import plain, summarise

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure


class Report:
    """Values, intervals, verdicts and the decision that they support. Print it, or ask for another form.

    Args:
        evidence: what `evaluate` learnt; only `evaluate` makes a report.
        parts: the same for each metric and segment, if there are several; `evidence` is the first.

    >>> log = ope.read({"reward": [0, 1] * 50, "behavior_prob": [0.5] * 100}, baselines=["logging"])
    >>> round(ope.evaluate(log, gamma=1).to_dict()["candidates"][0]["value"], 3)
    0.5
    """

    def __init__(self, evidence: Evidence, parts: Sequence[Evidence] = ()) -> None:
        self.evidence = evidence
        self._selection = Selection(evidence)
        self._parts = [self._selection if each is evidence else Selection(each) for each in parts]

    def _summarise(self, brief: bool) -> dict[str, Any]:
        parts = [summarise(each, brief) for each in self._parts]
        first = parts[0] if parts else summarise(self._selection, brief)
        return first | {"gate": self._gate, "parts": parts}

    @cached_property
    def _summary(self) -> dict[str, Any]:
        return self._summarise(brief=False)

    @cached_property
    def _gate(self) -> dict[str, Any] | None:
        return gate(self._parts or [self._selection])

    @property
    def passed(self) -> bool:
        """Whether the candidate in `require` is shown better, by more than the margin, on every metric."""
        if self._gate is None:
            raise InputError("There is no gate: name a candidate in evaluate's require.")
        return self._gate["passed"]

    def part(self, metric: str | None = None, segment: object = None) -> "Report":
        """The report on one metric, by default the first, in one segment or the whole log."""
        segment = "/".join(map(str, segment)) if isinstance(segment, tuple) else segment
        parts = [each.evidence for each in self._parts] or [self.evidence]
        for what, field, wanted in ("metric", "reward", metric), ("segment", "segment", segment):
            known = dict.fromkeys(filter(None, (getattr(each.origin, field) for each in parts)))
            if wanted is not None and str(wanted) not in known:
                others = suggest(str(wanted), known) if known else "there are none."
                raise InputError(f"No rows are of the {what} {wanted!r}: {others}")
            parts = [each for each in parts if wanted is None or getattr(each.origin, field) == str(wanted)]
        return Report(parts[0])

    def to_dict(self) -> dict[str, Any]:
        """Plain data, with None where there is no number. docs/reports.md lists the keys."""
        return json.loads(self.to_json(indent=None))

    def to_json(self, indent: int | None = 2) -> str:
        return json.dumps(self._summary, indent=indent, allow_nan=False)

    def to_frame(self, all_estimators: bool = False) -> "pandas.DataFrame":
        """A row for each candidate, or each of its estimators, in each metric and segment. Needs pandas."""
        keys, summary = (
            ("value", "stderr", "lower", "upper"),
            self._summary if all_estimators else self._summarise(True),
        )
        gains = {"gain": "value", "gain_lower": "lower", "gain_upper": "upper"}
        rows = [
            {
                **({"metric": part["reward"], "segment": part["segment"]} if summary["parts"] else {}),
                "name": c["name"],
                "estimator": name,
                **{key: e[key] for key in (*keys, "verdict")},
                "ess": c["ess"],
                "rests_on": ", ".join(e["rests_on"]),
                "reasons": " ".join(e["reasons"]),
                **{title: c["gain"][key] if name == c["estimator"] else None for title, key in gains.items()},
                "decision": c["decision"],
            }
            for part in summary["parts"] or [summary]
            for c in part["candidates"]
            for name, e in c["estimates"].items()
        ]
        return (
            optional("pandas", "frames").DataFrame(rows).astype(dict.fromkeys([*keys, "ess", *gains], float))
        )

    def table(self, truth: Sequence[float] | None = None) -> str:
        """The text of the report; `truth` adds a column of true values."""
        return text.render(self._summarise(brief=True), truth)

    def __repr__(self) -> str:
        return self.table()

    @overload
    def to_html(self, path: None = None) -> str: ...
    @overload
    def to_html(self, path: str | PathLike[str]) -> None: ...
    def to_html(self, path: str | PathLike[str] | None = None) -> str | None:
        """Write one self-contained page to `path`, whole or not at all; without a path, return its text."""
        if path is None:
            return self._page
        write_whole(Path(path), self._page)
        return None

    @cached_property
    def _page(self) -> str:
        from ope_jax.report import page  # matplotlib loads only when something is drawn

        return page.render(self.evidence, self._summary)

    def _repr_html_(self) -> str:
        from ope_jax.report import page

        return page.framed(self._page)

    def plot(self, kind: str = "estimates", candidates: str | Iterable[str] | None = None) -> "Figure":
        """A matplotlib figure.

        Args:
            kind: "estimates", "estimators", "returns", "weights", "ess" or "convergence".
            candidates: the names to show, in order. By default "estimates" shows all, "weights" the
                leading 30, and the others the leading six.
        """
        from ope_jax.report import plots

        rows = None if candidates is None else self._rows(candidates)
        return plots.plot(kind, self.evidence, self._summary, rows)

    def distribution(self, candidates: str | Iterable[str] | None = None) -> returns.Returns:
        """The distribution of each candidate's return, or the named ones': CDF, band, quantiles and CVaR."""
        rows = range(len(self.evidence.names)) if candidates is None else self._rows(candidates)
        return returns.distribution(self.evidence, rows)

    def compare(self, first: str, second: str) -> dict[str, Any]:
        """The paired difference `first` - `second`, with its interval and, if it is open, what would settle it."""
        evidence, rows = self.evidence, np.array([self._index(first), self._index(second)])
        if not np.isin(rows, self._selection.usable).all():
            return dict.fromkeys(("value", "stderr", "lower", "upper", "better", "more_episodes"))
        difference = self._selection.differences(rows[:1], rows[1:], evidence.z)
        found = {key: x.item() for key, x in difference._asdict().items()}
        higher, lower = (first, second)[:: evidence.question.sign]
        better = higher if found["lower"] > 0 else lower if found["upper"] < 0 else None
        open_gap = not better and found["stderr"] > 0
        more = (
            episodes_to_separate(evidence.episodes, found["value"], found["stderr"], evidence.level)
            if open_gap
            else None
        )
        return plain({**found, "better": better, "more_episodes": more})

    def _rows(self, names: str | Iterable[str]) -> list[int]:
        rows = [self._index(name) for name in ([names] if isinstance(names, str) else names)]
        if not rows:
            raise InputError("candidates is empty: name at least one, or leave it out.")
        return rows

    def _index(self, name: str) -> int:
        if name not in self.evidence.names:
            raise InputError(f"No candidate is named {name!r}: {suggest(str(name), self.evidence.names)}")
        return self.evidence.names.index(name)
