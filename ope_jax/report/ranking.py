"""The order in which plots and the page show candidates."""

from typing import Any

from ope_jax.core.findings import Verdict

LEADING = 3
TRUSTED = (str(Verdict.RELIABLE), str(Verdict.CAUTION))


def ranked(summary: dict[str, Any]) -> list[int]:
    """The recommended one, those that beat the log, the other judged ones, then the rest; best first.

    An unreliable value is mostly noise, so it does not set a candidate's place: those keep the input order.
    """
    selection = summary["selection"]
    better, unjudged = set(selection["better_than_logged"]), set(selection["unjudged"])

    def place(k: int) -> tuple[float, ...]:
        c = summary["candidates"][k]
        group = (
            (0, c["value"] * (1 if summary["minimize"] else -1))
            if c["verdict"] in TRUSTED
            else (Verdict[c["verdict"].upper()], 0)
        )
        return c["name"] != selection["recommended"], c["name"] not in better, c["name"] in unjudged, *group

    return sorted(range(len(summary["candidates"])), key=place)


def leading(summary: dict[str, Any], gate: dict[str, Any] | None) -> list[int]:
    """The few candidates that are shown segment by segment: the one at the gate first, and not the baseline."""
    names = [c["name"] for c in summary["candidates"]]
    order = dict.fromkeys([*([names.index(gate["name"])] if gate else []), *ranked(summary)])
    return [k for k in order if names[k] != summary["against"]][:LEADING] or [0]
