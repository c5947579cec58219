"""Whether one candidate is shown good enough, on every metric, and why."""

from collections.abc import Sequence
from typing import Any

from ope_jax.core.findings import Verdict
from ope_jax.inference.selection import Selection
from ope_jax.report.wording import baseline


def gate(parts: Sequence[Selection]) -> dict[str, Any] | None:
    """None if none was asked for. Segments take no part."""
    asked = [(each, k) for each in parts if (k := each.evidence.question.required) is not None]
    if not asked:
        return None
    checks = [(each.passes(k, each.evidence.question.margin), each, k) for each, k in asked]
    passed = all(so for so, _, _ in checks)
    reasons = [_reason(so, each, k) for so, each, k in checks if so == passed]
    name = asked[0][0].evidence.names[asked[0][1]]
    return {
        "name": name,
        "passed": passed,
        "reason": f"Gate {'passed' if passed else 'not passed'}. {' '.join(reasons)}",
    }


def _reason(passed: bool, selection: Selection, k: int) -> str:
    evidence, margin = selection.evidence, selection.evidence.question.margin
    name, base, metric = evidence.names[k], baseline(evidence), evidence.origin.reward or "the reward"
    if not selection.compared[k]:
        at = k if not selection.judged[k] or evidence.question.against is None else evidence.question.against
        needs, verdict = (
            set(selection.rests_on[at]) - set(evidence.assumed),
            Verdict(int(selection.verdicts[at])),
        )
        why = (
            f"rests on {' and '.join(sorted(needs))}"
            if needs and verdict <= Verdict.CAUTION
            else f"is {verdict}"
        )
        why = "" if selection.judged[at] else f": the estimate for {evidence.names[at]} {why}"
        return f"On {metric}, the log cannot compare {name} with {base}{why}."
    claim = f"better than {base}" + f" by more than {margin:g}" * (margin > 0)
    claim = f"no more than {-margin:g} worse than {base}" if margin < 0 else claim
    least = selection.joint_gains.lower[k]
    bound = (
        ""
        if passed != (least > margin)
        else f": its gain {'is at least' if passed else 'could be as low as'} {least:.3g}"
    )
    return f"On {metric}, {name} is {'' if passed else 'not '}shown {claim}{bound}."
