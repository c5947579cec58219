"""From a checked log and candidates in any form to flat `Scores`, fitting models where they are needed."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ope_jax.candidates.outputs import describe
from ope_jax.candidates.policies import Policies, count_policies
from ope_jax.candidates.scores import Scores
from ope_jax.core.checks import require_indices, step_place
from ope_jax.core.errors import InputError
from ope_jax.core.findings import COMPLETE_STATE, MODEL, Finding, Verdict, unassumed
from ope_jax.core.steps import Steps
from ope_jax.evaluation.fit_q import QModel, fit_steps
from ope_jax.models.choices import Chooser
from ope_jax.models.counts.q import CountedQ
from ope_jax.models.cross_fitting import can_fold
from ope_jax.models.logged import broken, broken_finding, count_choices, log_ratios, with_logged_propensities
from ope_jax.models.propensities import Propensities, fit_propensities
from ope_jax.models.training import ModelOptions, Training

__all__ = ["ModelOptions", "Scorer", "count_candidates", "fit_scorer", "needs_fit"]

ENOUGH_EPISODES = 50  # the effective sample size from which products of ratios serve
LEARNT_RATIOS = Finding(
    "Its importance weights collapse, so it rests on learned state ratios, whose own error the interval leaves "
    "out. Take it as a guess; for an interval that holds, log with a policy nearer to it.",
    Verdict.UNRELIABLE,
    "marginal",
    rests_on=MODEL,
)
CONTINUED_BY_TABLE = unassumed(
    COMPLETE_STATE, "A table of counts values what follows the log's last steps", "all"
)
CONTINUED_BY_MODEL = Finding(
    "A Q-model values what follows the log's last steps. The interval allows for as much error there as the "
    "model shows within the log.",
    Verdict.CAUTION,
    rests_on=MODEL,
)


def count_candidates(candidates: Any) -> int:
    if isinstance(candidates, Policies):
        return count_policies(candidates)
    return len(candidates.logp if isinstance(candidates, Scores) else candidates.probs)


def needs_fit(steps: Steps, candidates: Any, options: ModelOptions) -> bool:
    """Whether `fit_scorer` learns from its sample, which should then be large and random."""
    smoothed = isinstance(candidates, Policies) and any(kind.smoothed for kind in describe(steps, candidates))
    return smoothed or _lacks_propensities(steps) or _fits_q(steps, candidates, options)


def _lacks_propensities(steps: Steps) -> bool:
    return steps.behavior_logp is None and steps.behavior_probs is None


def _fits_q(steps: Steps, candidates: Any, options: ModelOptions) -> bool:
    return options.q is not None and steps.observations is not None and not isinstance(candidates, Scores)


@dataclass
class Scorer:
    """Scores any batch of whole episodes, and keeps what a report should say about how."""

    chooser: Chooser | None = None  # None: the candidates come as `Scores`
    propensities: Propensities | None = None
    model: QModel | None = None
    state_ratios: Callable[[Steps, np.ndarray], np.ndarray] | None = (
        None  # [K, T], from the log action ratios
    )
    whole_histories: bool = False  # the state ratios are products of all past ratios, so assume nothing
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    headline: dict[int, str] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)

    def __call__(self, steps: Steps, candidates: Any) -> tuple[Steps, Scores]:
        if self.chooser is None:
            return self.with_propensities(steps), candidates
        self.chooser.check(steps, candidates)
        steps = self.with_propensities(steps)
        if self.model is None:
            scores = self.chooser.scores(steps, candidates)
        else:
            scores = self.model.fitted.scores(steps, candidates, self.chooser)
        if self.state_ratios is not None:
            ratios = log_ratios(scores.logp, steps.behavior_logp)
            with np.errstate(invalid="ignore"):
                ratios += self.state_ratios(steps, ratios)
            scores = replace(scores, log_marginal=ratios)
        self._refuse_broken(steps, scores)
        return steps, scores

    def with_propensities(self, steps: Steps) -> Steps:
        if self.propensities is None:
            return with_logged_propensities(steps)
        return replace(steps, behavior_logp=self.propensities.logp(steps))

    def _refuse_broken(self, steps: Steps, scores: Scores) -> None:
        """Blank out, in place, the candidates that gave no number somewhere."""
        bad = broken(scores.logp)
        refused = {f.candidate for f in self.findings if f.verdict == Verdict.UNSUPPORTED}
        for index in np.flatnonzero(bad.any(1)).tolist():
            if index not in refused:
                self.findings.append(broken_finding(steps, index, bad[index].argmax()))
        blank = [index for index in range(len(bad)) if index in refused or bad[index].any()]
        for values in vars(scores).values():
            if values is not None:
                values[blank] = np.nan


def fit_scorer(sample: Steps, candidates: Any, options: ModelOptions) -> Scorer:
    """Fit what `options` ask for and the inputs allow. `sample` is the log, or a random part of it."""
    _check_options(sample, candidates, options)
    scorer = Scorer()
    if not isinstance(candidates, Scores):
        scorer.chooser = Chooser.of(sample, candidates, options.seed)
        scorer.chooser.check(sample, candidates)
    direct_only = isinstance(candidates, Scores) and candidates.q is not None and sample.actions is None
    if _lacks_propensities(sample) and not direct_only:
        _add_propensities(scorer, sample, options)
    if isinstance(candidates, Scores) and candidates.v_end is not None:
        scorer.findings.append(CONTINUED_BY_MODEL)
    if scorer.chooser is None or not needs_fit(sample, candidates, options):
        return scorer
    sample = scorer.with_propensities(sample)
    scorer.chooser = chooser = scorer.chooser.with_bandwidth(sample)
    if _fits_q(sample, candidates, options):
        _add_q(scorer, sample, candidates, chooser, options)
    if scorer.model and not isinstance(scorer.model.fitted, CountedQ) and options.marginal:
        _add_state_ratios(scorer, sample, candidates, chooser, options)
    _explain_smoothing(scorer, chooser)
    return scorer


def _check_options(sample: Steps, candidates: Any, options: ModelOptions) -> None:
    if not (isinstance(options.q, Training | QModel | None) or _is_auto(options.q)):
        raise InputError(f"q is {options.q!r}: give 'auto', None, an ope.Training or a model from ope.fit_q.")
    if not (isinstance(options.behavior, Training | None) or _is_auto(options.behavior)):
        raise InputError(f"behavior is {options.behavior!r}: give 'auto', None or an ope.Training.")
    given = isinstance(candidates, Scores) and candidates.v_end is not None
    asked = isinstance(options.q, Training | QModel) or (options.continuing and not given)
    if asked and not _fits_q(sample, candidates, options):
        what = "The continuing value needs a fitted Q, which" if options.continuing else "A fitted Q"
        raise InputError(
            f"{what} needs the log's observations, q other than None, and candidates as ope.ActionProbs, "
            "ope.Tabular or ope.Policies."
        )


def _is_auto(option: Any) -> bool:
    return isinstance(option, str) and option == "auto"


def _add_propensities(scorer: Scorer, sample: Steps, options: ModelOptions) -> None:
    if options.behavior is None or sample.actions is None:
        raise InputError(
            "The log has no propensities (behavior_logp). Estimating them needs the logged actions, "
            "and behavior other than None."
        )
    choices = scorer.chooser.choices if scorer.chooser else None
    if scorer.chooser is None and (sample.actions % 1 == 0).all():  # discrete, whatever their type
        choices = count_choices(sample)
        require_indices(sample.actions, choices, "actions", step_place(sample))
    scorer.propensities = fitted = fit_propensities(sample, choices, options)
    blind = ", and taken to ignore the state, as the log has no observations" * (sample.observations is None)
    scorer.notes.append(f"The logging policy was estimated by {fitted.kind}, cross-fitted by episode{blind}.")
    scorer.findings += fitted.findings
    scorer.details["behavior"] = {"model": fitted.kind, "miscalibration": fitted.errors}


def _add_q(scorer: Scorer, sample: Steps, candidates: Any, chooser: Chooser, options: ModelOptions) -> None:
    if isinstance(options.q, QModel):
        model: QModel | None = options.q
        options.q.require_fit_for(len(chooser.kinds), options)
        options.q.require_candidates(sample, candidates, chooser)
    else:
        required = options.continuing or isinstance(options.q, Training)
        model = fit_steps(sample, candidates, chooser, options, required=required)
    if model is None:
        scorer.notes.append(
            "Q was not fitted: there are too few independent episodes to cross-fit a network."
        )
        return
    scorer.model = model
    scorer.findings += model.findings
    scorer.headline |= dict.fromkeys(np.flatnonzero(model.fitted.failed).tolist(), "wpdis")
    episodes = f"cross-fitted on {model.fitted.episodes:,} episodes"
    if isinstance(model.fitted, CountedQ):
        scorer.whole_histories = not model.fitted.model.markov
        scorer.findings += [CONTINUED_BY_TABLE] * options.continuing
        scorer.notes.append(f"Q was counted in a table, {episodes}.")
        return
    scorer.details["convergence"] = model.convergence
    scorer.findings += [CONTINUED_BY_MODEL] * options.continuing
    note = f"Q was fitted by a network, {episodes}."
    if (better := model.fitted.linear.better).any():
        note += (
            f" For {better.sum()} of {len(better)} candidates a ridge model did better, and is used instead."
        )
    scorer.notes += [note, *_fit_notes(model.findings)]


def _fit_notes(findings: list[Finding]) -> list[str]:
    """A finding that leaves the headline's verdict alone would otherwise go unprinted."""
    which: dict[str, list[str]] = {}
    for finding in findings:
        if finding.about != "all":
            which.setdefault(finding.reason, []).append(str(finding.candidate))
    return [f"For candidate{'s' * (len(ks) > 1)} {', '.join(ks)}: {reason}" for reason, ks in which.items()]


def _add_state_ratios(
    scorer: Scorer, sample: Steps, candidates: Any, chooser: Chooser, options: ModelOptions
) -> None:
    """A network where products of ratios collapse. Elsewhere those products serve, and need no fit."""
    from ope_jax.models.networks.ratios import effective_shares, fit_state_ratios, past_ratios

    shares = effective_shares(sample, candidates, chooser)
    enough = shares * len(sample.lengths) >= ENOUGH_EPISODES
    if not can_fold(sample, options.seed) or (enough | np.isnan(shares)).all():
        scorer.state_ratios, scorer.whole_histories = past_ratios, True
        return
    fitted = fit_state_ratios(sample, candidates, chooser, options)
    scorer.state_ratios = lambda steps, _: fitted(steps)
    scorer.findings.append(LEARNT_RATIOS)
    # Where the products are enough, an interval that holds is worth more than a narrower one that may not.
    scorer.headline = dict.fromkeys(np.flatnonzero(enough).tolist(), "wdr") | scorer.headline


def _explain_smoothing(scorer: Scorer, chooser: Chooser) -> None:
    if chooser.bandwidth is None:
        return
    scorer.details["bandwidth"] = chooser.bandwidth.tolist()
    widths = ", ".join(f"{width:.3g}" for width in chooser.bandwidth[:4]) + ", ..." * (
        len(chooser.bandwidth) > 4
    )
    for index in chooser.smoothed:
        direct = scorer.model is not None and not scorer.model.fitted.failed[index]
        reason = (
            "It is deterministic with continuous actions, so it has no density ratio. "
            + "Its headline is the direct method. " * direct
            + f"Weighted estimates use a Gaussian kernel around its action (bandwidth {widths}, unless it "
            "set its own), which biases them, so nothing in the log bounds the error."
        )
        scorer.findings.append(Finding(reason, Verdict.UNRELIABLE, "all", index))
        if direct:
            scorer.headline[index] = "dm"
