"""The words that differ from one report to another."""

import re

from ope_jax.inference.evidence import Evidence

IN_ROWS = {
    "an episode": "a row",
    "episodes": "rows",
    "episode": "row",
    "returns": "rewards",
    "return": "reward",
}
_WORDS = re.compile(rf"(?<![\w'/.-])({'|'.join(IN_ROWS)})(?![\w'/-]| [=<>])")


def in_its_terms(evidence: Evidence, sentence: str) -> str:
    """Where every episode has one step, they are a table's rows, and their returns are its rewards."""
    return _WORDS.sub(lambda found: IN_ROWS[found[0]], sentence) if evidence.one_step else sentence


def quantity(evidence: Evidence) -> str:
    direction = "lower" if evidence.question.minimize else "higher"
    if evidence.one_step:
        return f"mean {evidence.origin.reward or 'reward'} of a row; {direction} is better"
    horizon = "with no time limit" if evidence.continuing else "to its end or time limit"
    return (
        f"expected return of an episode, {horizon}, discounted by {evidence.gamma:g}; {direction} is better"
    )


def baseline(evidence: Evidence) -> str:
    against = evidence.question.against
    return "the logging policy" if against is None else evidence.names[against]
