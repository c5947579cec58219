"""Which candidates the log supports, as data and as a few sentences."""

from typing import Any

import numpy as np

from ope_jax.core.verdict import Verdict
from ope_jax.inference.selection import Selection

LISTED = 5


def selection_summary(selection: Selection) -> dict[str, Any]:
    names = selection.evidence.names
    best = None
    if len(selection.usable):
        k = selection.usable[selection.values[selection.usable].argmax()]
        lower, upper = selection.simultaneous[:, k]
        best = {"name": names[k], "value": selection.corrected_best, "lower": lower, "upper": upper}
    summary = {
        "contenders": [names[k] for k in selection.contenders],
        "better_than_logged": [names[k] for k in selection.better_than_logged],
        "unjudged": [names[k] for k in np.setdiff1d(np.arange(len(names)), selection.usable)],
        "recommended": next(
            (names[k] for k in selection.better_than_logged if k in selection.contenders), None
        ),
        "best": best,
    }
    return {**summary, "decision": " ".join(_sentences(selection, summary))}


def listing(names: list[str]) -> str:
    shown = ", ".join(names[:LISTED])
    return shown if len(names) <= LISTED else f"{shown} and {len(names) - LISTED} more"


def _sentences(selection: Selection, summary: dict[str, Any]) -> list[str]:
    evidence, count = selection.evidence, len(selection.evidence.names)
    better, contenders, unjudged = (summary[key] for key in ("better_than_logged", "contenders", "unjudged"))
    if not contenders:
        which = "the" if count == 1 else "any"
        if (evidence.headline(evidence.estimates.verdict) <= Verdict.CAUTION).any():
            return ["The log cannot tell: what estimates it gives rest on a model, so they are not compared."]
        return [f"The log cannot tell: it gives no usable estimate for {which} candidate."]
    if better:
        said = [f"Shown better than the logging policy: {listing(better)}."]
        verdicts = evidence.headline(evidence.estimates.verdict)[selection.better_than_logged]
        cautious = [
            name for name, verdict in zip(better, verdicts, strict=True) if verdict == Verdict.CAUTION
        ]
        if cautious:
            said.append(
                f"That holds only with caution{'' if cautious == better else f' for {listing(cautious)}'}."
            )
    elif evidence.continuing:
        said = ["To compare continuing values with the logging policy, add it as a candidate."]
    elif (selection.joint_gains.upper[selection.usable] < 0).all():
        said = [
            f"Shown worse than the logging policy: {listing([evidence.names[k] for k in selection.usable])}."
        ]
    else:
        said = [
            f"The log cannot tell that {'the' if count == 1 else 'any'} candidate beats the logging policy."
        ]
    if len(contenders) > 1:
        said.append(f"The best could be any of {listing(contenders)}.")
    elif len(selection.usable) > 1:
        said.append(f"The best{' of those judged' if unjudged else ''} is {contenders[0]}.")
    if unjudged:
        said.append(f"The log cannot judge {len(unjudged)} of the {count} candidates.")
    return said
