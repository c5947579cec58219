"""The range of the returns: what the log shows of it, and what the user's bounds add."""

import numpy as np

from ope_jax.core.findings import Finding, Verdict
from ope_jax.evaluation.census import Census
from ope_jax.evaluation.request import Bounds
from ope_jax.evaluation.scoring import ScoredLog
from ope_jax.inference.bounds import bounds_on_return
from ope_jax.inference.evidence import Sample
from ope_jax.inference.unseen import HEAVY_TAIL, tail_shapes

HEAVY_TAILED = Finding(
    "The logged returns have so heavy a tail that their mean depends on values larger than any in the log. Cap "
    "the rewards at a level that still matters to you, and give it as reward_bounds.",
    Verdict.UNRELIABLE,
    "returns",
)


def return_findings(returns: tuple[float, float], sample: Sample | None, declared: Bounds) -> list[Finding]:
    least, greatest = returns
    if greatest - least > 1e-6 * abs(greatest):
        unbounded = np.isinf([each or (-np.inf, np.inf) for each in declared]).all(0)
        return [HEAVY_TAILED] * bool(sample and (tail_shapes(sample.returns)[unbounded] > HEAVY_TAIL).any())
    reason = (
        f"Every logged return is {greatest:.4g}, so the log cannot show how returns vary, or tell candidates "
        "apart."
    )
    if any(each and np.isfinite(each).all() for each in declared):
        return [
            Finding(
                f"Every logged return is {greatest:.4g}, so its interval rests on the bounds alone.",
                Verdict.CAUTION,
            )
        ]
    advice = "" if any(declared) else " Give reward_bounds for guaranteed bounds, which still hold."
    return [Finding(reason + advice, Verdict.UNRELIABLE)]


def possible_returns(logged: tuple[float, float], census: Census, declared: Bounds) -> np.ndarray:
    """The extremes that intervals allow for: the logged ones, or those that the declared bounds add."""
    ends, (rewards, returns) = np.array(logged), declared
    if rewards:  # one reward at its bound, since unseen outcomes are rare and so come singly
        ends += np.nan_to_num(np.subtract(rewards, census.rewards), posinf=0, neginf=0)
    if returns:
        ends = np.where(np.isfinite(returns), ends.clip(*returns) if rewards else returns, ends)
    return ends


def return_limits(log: ScoredLog) -> tuple[tuple[float, float] | None, list[str]]:
    """The range of returns on which guaranteed bounds rest, or None if they cannot be given; and notes."""
    rewards, returns = log.request.bounds
    if rewards is None and returns is None:
        return None, []
    census, steps = log.census, log.checked.sample.steps
    obstacles = {
        "the propensities are estimated or smoothed": not steps.has_propensities
        or bool(log.models.scoring.smoothed),
        "the rows are weighted": steps.weights is not None,
        "the episodes are clustered": census.clusters is not None,
        "some episodes are unfinished": census.unfinished > 0 or bool(census.endings.censored_share),
        "the continuing value rests on a model": "v_end" in log.inputs,
    }
    if any(obstacles.values()):
        return None, [f"No guaranteed bounds: {', and '.join(why for why, so in obstacles.items() if so)}."]
    low, high = returns or (-np.inf, np.inf)
    if rewards:
        # A candidate's episodes may be longer than any logged, unless the log shows the time limit.
        longest = (
            census.longest if census.endings.shows_time_limit() else log.checked.sample.header.width or np.inf
        )
        implied = bounds_on_return(rewards, log.request.task.gamma, longest)
        low, high = max(low, implied[0]), min(high, implied[1])
    note = f"Guaranteed bounds assume that any episode's return lies in [{low:.6g}, {high:.6g}]"
    if rewards and not returns and longest < np.inf:
        note += f", as it does in up to {longest:,} step{'s' * (longest > 1)}"
    if rewards and np.isfinite(rewards).all() and np.isinf([low, high]).any():
        note += ". The log shows no time limit: give finite return_bounds"
    return (low, high), [note + "."]
