"""What a run assumed about the log as a whole, in words, and whether guaranteed bounds can be given."""

from typing import NamedTuple

import numpy as np

from ope_jax.core.findings import Finding, Verdict
from ope_jax.evaluation.census import Census
from ope_jax.evaluation.scoring import ScoredLog
from ope_jax.inference.bounds import bounds_on_return
from ope_jax.inference.evidence import Sample
from ope_jax.inference.unseen import HEAVY_TAIL, tail_shapes

AT_THE_LIMIT = 10  # so many episodes of the greatest length, and none longer, mark a time limit
HEAVY_TAILED = Finding(
    "The logged returns have so heavy a tail that their mean depends on values larger than any in the log. Cap "
    "the rewards at a level that still matters to you, and give it as reward_bounds.",
    Verdict.UNRELIABLE,
    "returns",
)


def end_notes(census: Census, continuing: bool) -> list[str]:
    """On the episodes that the logger cut short."""
    how = "the Q-model values what would have followed"
    if not continuing:
        how = (
            "they count as far as they go, and episodes that ran on stand in for the rest, "
            "which assumes that the logger stopped regardless of what was happening"
        )
    notes = [f"{census.unfinished:,} of {census.episodes:,} episodes are unfinished: {how}."] * bool(
        census.unfinished
    )
    early = (census.ends[1] - census.ends[2])[:-1].sum() / census.ends[0].sum()
    if early and not continuing:
        notes.append(
            f"{100 * early:.3g}% of episodes are truncated before step {census.longest:,}, which others reach. A time "
            f"limit has one length, so they are taken as unfinished: {how}. If they were over, mark them terminated."
        )
    return notes


def contradiction_notes(census: Census) -> list[str]:
    if not census.impossible:
        return []
    more = f" and at {census.impossible - 1:,} more steps" if census.impossible > 1 else ""
    return [
        f"The log contradicts itself at {census.first_impossible}{more}: the logged action has behaviour "
        "probability 0. The ratio there is 0 for candidates that never take it; the others are unsupported."
    ]


class Declared(NamedTuple):
    """The user's bounds, if any, on one reward and on a return."""

    rewards: tuple[float, float] | None
    returns: tuple[float, float] | None


def return_findings(returns: tuple[float, float], sample: Sample | None, declared: Declared) -> list[Finding]:
    least, greatest = returns
    if greatest - least > 1e-6 * abs(greatest):
        unbounded = np.isinf([each or (-np.inf, np.inf) for each in declared]).all(0)
        return [HEAVY_TAILED] * bool(sample and (tail_shapes(sample.returns)[unbounded] > HEAVY_TAIL).any())
    reason = (
        f"Every logged return is {greatest:.4g}, so the log cannot show how returns vary, or tell candidates "
        "apart."
    )
    advice = "" if any(declared) else " Give reward_bounds for guaranteed bounds, which still hold."
    return [Finding(reason + advice, Verdict.UNRELIABLE)]


def possible_returns(logged: tuple[float, float], census: Census, declared: Declared) -> tuple[float, float]:
    """The extremes that intervals allow for: the logged ones, or those that the declared bounds add."""
    ends, (rewards, returns) = np.array(logged), declared
    if rewards:  # one reward at its bound, since unseen outcomes are rare and so come singly
        ends += np.nan_to_num(np.subtract(rewards, census.rewards), posinf=0, neginf=0)
    if returns:
        ends = np.where(np.isfinite(returns), ends.clip(*returns) if rewards else returns, ends)
    return ends[0], ends[1]


def return_limits(
    log: ScoredLog, gamma: float, continuing: bool, declared: Declared
) -> tuple[tuple[float, float] | None, list[str]]:
    """The range of returns on which guaranteed bounds rest, or None if they cannot be given; and notes."""
    rewards, returns = declared
    if rewards is None and returns is None:
        return None, []
    census = log.census
    obstacles = {
        "the propensities are estimated or smoothed": not log.exact_weights,
        "the rows are weighted": log.weighted_rows,
        "the episodes are clustered": census.clusters is not None,
        "some episodes are unfinished": census.unfinished > 0 or census.censored,
        "the continuing value rests on a model": continuing,
    }
    if any(obstacles.values()):
        return None, [f"No guaranteed bounds: {', and '.join(why for why, so in obstacles.items() if so)}."]
    low, high = returns or (-np.inf, np.inf)
    if rewards:
        # A candidate's episodes may be longer than any logged, unless the log shows the time limit.
        evident = census.truncated or census.shortest == census.longest or census.ends[0, -1] >= AT_THE_LIMIT
        longest = census.longest if evident else log.width or np.inf
        implied = bounds_on_return(rewards, gamma, 1, longest)
        low, high = max(low, implied[0]), min(high, implied[1])
    note = f"Guaranteed bounds assume that any episode's return lies in [{low:.6g}, {high:.6g}]"
    if rewards and not returns and longest < np.inf:
        note += f", as it does in up to {longest:,} step{'s' * (longest > 1)}"
    if rewards and np.isfinite(rewards).all() and np.isinf([low, high]).any():
        note += ". The log shows no time limit: give finite return_bounds"
    return (low, high), [note + "."]
