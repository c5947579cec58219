"""What a run assumed about the log as a whole, in words, and whether guaranteed bounds can be given."""

import numpy as np

from ope_jax.core import censoring
from ope_jax.core.verdict import Finding, Verdict
from ope_jax.engine.scored import ScoredLog
from ope_jax.engine.survey import Survey
from ope_jax.inference.bounds import bounds_on_return

AT_THE_LIMIT = 10  # so many episodes of the greatest length, and none longer, mark a time limit


def end_findings(survey: Survey, gamma: float, continuing: bool) -> tuple[list[str], list[Finding]]:
    """Notes and findings on the episodes that the logger left unfinished."""
    if not survey.unfinished:
        return [], []
    how = (
        "the Q-model values what would have followed"
        if continuing
        else (
            "they count as far as they go, and episodes that ran on stand in for the rest, "
            "which assumes that the logger stopped regardless of what was happening"
        )
    )
    notes = [f"{survey.unfinished:,} of {survey.episodes:,} episodes are unfinished: {how}."]
    beyond, longest = censoring.outrunning(survey.ends)
    if continuing or not censoring.too_many_unseen(beyond * gamma**longest, survey.episodes):
        return notes, []
    reason = (
        f"About {min(beyond, 1):.0%} of episodes run past step {survey.longest}, where the log stops, so this is "
        "the value up to that step only. If that is the task's time limit, mark those episodes as truncated; "
        "for the value beyond it, ask for the continuing value."
    )
    return notes, [Finding(reason, Verdict.CAUTION)]


def contradiction_notes(survey: Survey) -> list[str]:
    if not survey.impossible:
        return []
    more = f" and at {survey.impossible - 1:,} more steps" if survey.impossible > 1 else ""
    return [
        f"The log contradicts itself at {survey.first_impossible}{more}: the logged action has behaviour "
        "probability 0. The ratio there is 0 for candidates that never take it; the others are unsupported."
    ]


def return_findings(returns: tuple[float, float], continuing: bool) -> list[Finding]:
    least, greatest = returns
    if continuing or greatest - least > 1e-6 * abs(greatest):
        return []
    reason = (
        f"Every logged return is {greatest:.4g}, so the log cannot show how returns vary, or tell candidates "
        "apart. Give reward_bounds for an interval that still holds."
    )
    return [Finding(reason, Verdict.UNRELIABLE, "weights")]


def return_limits(
    log: ScoredLog,
    gamma: float,
    continuing: bool,
    rewards: tuple[float, float] | None,
    returns: tuple[float, float] | None,
) -> tuple[tuple[float, float] | None, list[str]]:
    """The range of returns on which guaranteed bounds rest, or None if they cannot be given; and notes."""
    if rewards is None and returns is None:
        return None, []
    survey = log.survey
    obstacles = {
        "the propensities are estimated or smoothed": not log.exact_weights,
        "the rows are weighted": log.weighted_rows,
        "the episodes are clustered": survey.clusters is not None,
        "some episodes are unfinished": survey.unfinished > 0,
        "the continuing value rests on a model": continuing,
    }
    if any(obstacles.values()):
        return None, [f"No guaranteed bounds: {', and '.join(why for why, so in obstacles.items() if so)}."]
    low, high = returns or (-np.inf, np.inf)
    if rewards:
        # A candidate's episodes may be longer than any logged, unless the log shows the time limit.
        evident = survey.truncated or survey.shortest == survey.longest or survey.ends[0, -1] >= AT_THE_LIMIT
        longest = survey.longest if evident else log.width or np.inf
        implied = bounds_on_return(rewards, gamma, 1, longest)
        low, high = max(low, implied[0]), min(high, implied[1])
    limit = f", as it does in up to {longest:,} steps" if rewards and not returns and longest < np.inf else ""
    advice = (
        "" if np.isfinite([low, high]).all() else " The log shows no time limit: give finite return_bounds."
    )
    note = (
        f"Guaranteed bounds assume that any episode's return lies in [{low:.6g}, {high:.6g}]{limit}.{advice}"
    )
    return (low, high), [note]
