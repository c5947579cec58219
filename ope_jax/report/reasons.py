"""Why a candidate got its verdict, and what to do next: the rules and findings that hold of it."""

from ope_jax.core.findings import MODEL, Verdict
from ope_jax.inference import planning
from ope_jax.inference.evidence import Evidence
from ope_jax.inference.rules import FEW_EPISODES, Facts


def reasons(evidence: Evidence, k: int, name: str) -> list[str]:
    """For candidate `k` under the estimator `name`, the gravest first."""
    verdict = evidence.estimates.verdict[name][k]
    if not verdict:
        return _range_reasons(evidence, k, name)
    found = [
        (limit, f.reason, "") for f in evidence.findings_on(k, name) if (limit := evidence.limit(f, name))
    ]
    if not any(limit == Verdict.UNSUPPORTED for limit, _, _ in found):  # which leaves the numbers meaningless
        facts = Facts(*(x[k] for x in evidence.facts[name]))
        found += [(rule.verdict, rule.reason(facts), rule.advice) for rule in evidence.rules_on(k, name)]
    if verdict >= Verdict.NO_OVERLAP:  # there is no number to find more fault with
        found = [each for each in found if each[0] >= Verdict.NO_OVERLAP]
    said, advised = [], {""}
    for _, reason, advice in sorted(found, key=lambda each: -each[0]):
        said.append(reason if advice in advised else f"{reason} {advice}")
        advised.add(advice)
    return [*dict.fromkeys(said), *_range_reasons(evidence, k, name)]


def more_episodes(evidence: Evidence, k: int) -> int | None:
    """To make the headline reliable, if a thin spread is all that stands in the way."""
    name = evidence.headlines[k]
    if evidence.rules_on(k, name) != [FEW_EPISODES] or any(
        evidence.limit(f, name) for f in evidence.findings_on(k, name)
    ):
        return None
    return planning.episodes_to_reliable(evidence.episodes, float(evidence.estimates.df[name][k]))


def _range_reasons(evidence: Evidence, k: int, name: str) -> list[str]:
    (least, greatest), value = evidence.returns, evidence.estimates.value[name][k]
    outside = max(least - value, value - greatest) > 1e-5 * abs(value)
    if (
        not outside
        or name == MODEL
        or evidence.continuing
        or evidence.estimates.verdict[name][k] >= Verdict.NO_OVERLAP
    ):
        return []
    return [
        f"It lies outside the range of the logged returns, [{least:.4g}, {greatest:.4g}]. Weights and model "
        "corrections can do that; it is not clipped, which would bias it."
    ]
