"""Which estimate each candidate leads with: the best of those that rest on nothing unassumed."""

from dataclasses import replace

import numpy as np

from ope_jax.core.findings import Verdict
from ope_jax.inference import intervals
from ope_jax.inference.evidence import Evidence
from ope_jax.inference.selection import Selection


def settle_headlines(evidence: Evidence, preferred: list[str], weights_only: str) -> Evidence:
    """From `evidence` in which all candidates lead with `weights_only`, as if there were no Q-model.

    A model may add to what the weights show, but never takes away from it. The covariance is left as it was.
    """
    count, verdicts = len(preferred), evidence.estimates.verdict
    earned = np.zeros(count, bool)
    # Against a rival the covariance matters; and at every look, a second chance to pass would be a second risk.
    plain = (
        evidence.question.against is None and not evidence.question.anytime and evidence.question.share == 1
    )
    earned[Selection(evidence).better_than_logged if plain else []] = True
    # The level for independent candidates is the strictest that the final selection can use.
    strict = intervals.normal_quantile(evidence.confidence ** (1 / count))
    views = {name: Selection(replace(evidence, headlines=[name] * count)) for name in evidence.gains}
    judged = {name: view.judged for name, view in views.items()}
    shown = {name: view.shown_better(view.gains(strict)) if plain else earned for name, view in views.items()}

    def headline(k: int, first: str) -> str:
        second = "wdr" if "wdr" in views else weights_only
        for name in (first, second):
            if shown[name][k]:
                return name
        if earned[k]:
            return weights_only
        if judged[first][k]:
            return first
        sound = Verdict.RELIABLE if verdicts[first][k] <= Verdict.CAUTION else Verdict.CAUTION
        return second if verdicts[second][k] <= sound else first

    headlines = [headline(k, first) for k, first in enumerate(preferred)]
    earned &= np.array(headlines) == weights_only
    return replace(evidence, headlines=headlines, earned=np.flatnonzero(earned))
