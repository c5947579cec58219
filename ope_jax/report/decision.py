"""What the log shows and what is the best guess, as data and as a few sentences."""

from typing import Any

import numpy as np

from ope_jax.core.findings import ASSUMPTIONS, MODEL, Verdict
from ope_jax.inference.selection import Selection
from ope_jax.report.wording import baseline

LISTED = 5
NO_CHOICE = "No candidate is recommended"
MODELS = {"rollouts": "rollouts in fitted dynamics", "dm": "fitted Q"}


def selection_summary(selection: Selection) -> dict[str, Any]:
    names, best = selection.evidence.names, None
    if len(selection.usable):
        k = selection.usable[selection.merits[selection.usable].argmax()]
        lower, upper = selection.simultaneous[:, k]
        best = {"name": names[k], "value": selection.corrected_best, "lower": lower, "upper": upper}
    lists = {
        "contenders": selection.contenders,
        "better_than_logged": selection.better_than_logged,
        "unjudged": np.flatnonzero(~selection.judged),
        "ranking": selection.ranking,
        "shortlist": selection.shortlist,
    }
    return {
        **{key: [names[k] for k in rows] for key, rows in lists.items()},
        "recommended": None if selection.recommended is None else names[selection.recommended],
        "best": best,
        "decision": " ".join([*_shown(selection), *_withheld(selection)]),
        "guess": _guess(selection),
    }


def decision_on(selection: Selection, k: int) -> str:
    """In a word or two."""
    words = {
        "recommended": k == selection.recommended,
        "better": k in selection.better_than_logged,
        "worse": k in selection.worse_than_logged,
        "baseline": k == selection.evidence.question.against,
        "unjudged": not selection.judged[k],
    }
    return next((word for word, so in words.items() if so), "cannot tell")


def heading(summary: dict[str, Any], name: str | None = None) -> str:
    """The decision in a few words. `name` stands in for the recommended candidate's own."""
    chosen = next(
        (c for c in summary["candidates"] if c["name"] == summary["selection"]["recommended"]), None
    )
    if chosen is None:
        return (
            f"Test online first: {listing(summary['selection']['shortlist'])}"
            if leads_with_guess(summary)
            else NO_CHOICE
        )
    caution = " with caution" * (chosen["verdict"] == str(Verdict.CAUTION))
    return f"Recommended{caution}: {chosen['name'] if name is None else name}"


def leads_with_guess(summary: dict[str, Any]) -> bool:
    """Where only the models can tell candidates apart."""
    selection = summary["selection"]
    sign = -1 if summary["minimize"] else 1
    least = sign * summary["logged"]["value"] if summary["logged"] else -np.inf
    listed = (c for c in summary["candidates"] if c["name"] in selection["shortlist"])
    guessed = any(c["estimator"] == MODEL and sign * c["value"] > least for c in listed)
    return guessed and selection["recommended"] is None and bool(selection["guess"])


def paragraphs(summary: dict[str, Any]) -> list[str]:
    """What follows the heading."""
    decision, guess = summary["selection"]["decision"], summary["selection"]["guess"]
    return [guess, f"{NO_CHOICE}. {decision}"] if leads_with_guess(summary) else [decision, guess]


def listing(names: list[str]) -> str:
    shown = ", ".join(names[:LISTED])
    return shown if len(names) <= LISTED else f"{shown} and {len(names) - LISTED} more"


def _named(selection: Selection, rows: np.ndarray) -> str:
    return listing([selection.evidence.names[k] for k in rows])


def _shown(selection: Selection) -> list[str]:
    count, judged = len(selection.judged), len(selection.usable)
    better, contenders, which = (
        selection.better_than_logged,
        selection.contenders,
        "the" if count == 1 else "any",
    )
    if not judged:
        usable = (selection.verdicts <= Verdict.CAUTION).any()
        why = (
            "its usable estimates rest on what it cannot check"
            if usable
            else f"it gives no usable estimate for {which} candidate"
        )
        return [f"The log cannot tell: {why}."]
    base, against = baseline(selection.evidence), selection.evidence.question.against
    if against is not None and not selection.judged[against]:
        said = [f"The log cannot judge {base}, so nothing can be shown better than it."]
    elif len(better):
        said = [f"Shown better than {base}: {_named(selection, better)}."]
        cautious = better[selection.verdicts[better] == Verdict.CAUTION]
        if len(cautious):
            some = f" for {_named(selection, cautious)}" * (len(cautious) < len(better))
            said.append(f"That holds only with caution{some}.")
    elif selection.evidence.continuing and against is None:
        said = [
            "Continuing values have no baseline in the log. To compare them with the logging policy, "
            "make it one of the candidates and name it in against."
        ]
    elif 0 < len(selection.worse_than_logged) == selection.compared.sum():
        said = [f"Shown worse than {base}: {_named(selection, selection.worse_than_logged)}."]
    else:
        said = [f"The log cannot tell that {which} candidate beats {base}."]
    best = "The best" + " of those judged" * (judged < count)
    if judged > 1:
        said.append(
            f"{best} {'could be any of' if len(contenders) > 1 else 'is'} {_named(selection, contenders)}."
        )
    if used := _meanings([each for k in selection.usable for each in selection.rests_on[k]]):
        said.append(f"This assumes that {used}.")
    return said + [f"The log cannot judge {count - judged} of the {count} candidates."] * (judged < count)


def _withheld(selection: Selection) -> list[str]:
    """How to have the candidates judged that only an assumption holds back."""
    assumed = set(selection.evidence.assumed)
    held = [
        k
        for k in np.flatnonzero(~selection.judged & (selection.verdicts <= Verdict.CAUTION))
        if set(selection.rests_on[k]) <= set(ASSUMPTIONS)
    ]
    if not held:
        return []
    needed = {each for k in held for each in selection.rests_on[k]}
    names = [each for each in ASSUMPTIONS if each in needed | assumed]
    return [
        f"If {_meanings(list(needed - assumed))}, pass assume={names} (--assume {','.join(names)}) to have "
        f"{_named(selection, np.array(held))} judged."
    ]


def _meanings(assumptions: list[str]) -> str:
    return " and ".join(meaning for name, meaning in ASSUMPTIONS.items() if name in assumptions)


def _guess(selection: Selection) -> str:
    rows = selection.shortlist
    if rows.tolist() in ([], [selection.recommended]) or len(selection.judged) < 2:
        return ""
    said = f"Best guess, most promising first: {_named(selection, rows)}."
    if rests_on := sorted({each for k in rows for each in selection.rests_on[k]}):
        kinds = " and ".join(
            MODELS[name]
            for name, shares in selection.evidence.shares.get(MODEL, {}).items()
            if any(shares[k] and selection.evidence.headlines[k] == MODEL for k in rows)
        )
        said += f" It rests on {', '.join(rests_on)}{f' ({kinds})' * bool(kinds)}."
    if len(doubtful := rows[selection.verdicts[rows] > Verdict.CAUTION]):
        said += f" No interval holds for {_named(selection, doubtful)}."
    beyond = np.setdiff1d(selection.ranking[selection.verdicts[selection.ranking] > Verdict.CAUTION], rows)
    if len(beyond := beyond[np.array(selection.evidence.headlines)[beyond] == MODEL]):
        said += f" The models are too unsure to rule out {_named(selection, beyond)}."
    return said
