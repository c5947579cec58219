"""What `evaluate` returns."""

import json
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from ope_jax.core.errors import InputError, suggest
from ope_jax.inference.evidence import Evidence
from ope_jax.inference.intervals import normal_quantile
from ope_jax.inference.planning import episodes_to_separate
from ope_jax.inference.selection import Selection
from ope_jax.report import text
from ope_jax.report.summary import plain, summarise

if TYPE_CHECKING:
    import pandas


class Report:
    """Values, intervals, verdicts and the decision that they support."""

    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        self._selection = Selection(evidence)

    @cached_property
    def _summary(self) -> dict[str, Any]:
        with np.errstate(all="ignore"):  # candidates with no number stay without one
            return summarise(self._selection)

    def to_dict(self) -> dict[str, Any]:
        """Plain data, with None where there is no number. docs/reports.md lists the keys."""
        return json.loads(self.to_json(indent=None))

    def to_json(self, indent: int | None = 2) -> str:
        return json.dumps(self._summary, indent=indent, allow_nan=False)

    def to_frame(self, all_estimators: bool = False) -> "pandas.DataFrame":
        """A row for each candidate's headline, or for each candidate and estimator. Needs pandas."""
        import pandas

        keys = ("value", "stderr", "lower", "upper", "verdict")
        rows = [
            {
                "name": c["name"],
                "estimator": name,
                **{key: e[key] for key in keys},
                "ess": c["ess"],
                "reasons": " ".join(e["reasons"]),
            }
            for c in self._summary["candidates"]
            for name, e in c["estimates"].items()
            if all_estimators or name == c["estimator"]
        ]
        return pandas.DataFrame(rows).astype(dict.fromkeys([*keys[:4], "ess"], float))

    def table(self, truth: Sequence[float] | None = None) -> str:
        """The text of the report; `truth` adds a column of true values."""
        return text.render(self._summary, truth)

    def __repr__(self) -> str:
        return self.table()

    def compare(self, first: str, second: str) -> dict[str, Any]:
        """The paired difference `first` - `second`, with its interval and, if it is open, what would settle it."""
        evidence, rows = self.evidence, np.array([self._index(first), self._index(second)])
        if not np.isin(rows, self._selection.usable).all():
            return dict.fromkeys(("value", "stderr", "lower", "upper", "better", "more_episodes"))
        z = normal_quantile(evidence.confidence)
        found = {
            key: x.item() for key, x in self._selection.differences(rows[:1], rows[1:], z)._asdict().items()
        }
        better = first if found["lower"] > 0 else second if found["upper"] < 0 else None
        open_gap = not better and found["stderr"] > 0
        more = (
            episodes_to_separate(evidence.episodes, found["value"], found["stderr"], evidence.confidence)
            if open_gap
            else None
        )
        return plain({**found, "better": better, "more_episodes": more})

    def _index(self, name: str) -> int:
        if name not in self.evidence.names:
            raise InputError(f"No candidate is named {name!r}: {suggest(str(name), self.evidence.names)}")
        return self.evidence.names.index(name)
