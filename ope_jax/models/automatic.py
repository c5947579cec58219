"""Which models a log needs, and fitting each on what the ones before it add."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Literal, NamedTuple, TypeAlias, cast

import numpy as np

from ope_jax.candidates.batch import Batch, Scoring
from ope_jax.candidates.score import kernel_bandwidth
from ope_jax.core.blockwise import take_rows
from ope_jax.core.checks import require_indices
from ope_jax.core.errors import InputError
from ope_jax.core.findings import COMPLETE_STATE, MODEL, NO_CONFOUNDING, Finding, Verdict, unassumed
from ope_jax.models.counts.behavior import CountedBehaviorLearner
from ope_jax.models.counts.q import CountedQLearner
from ope_jax.models.cross_fitting import CrossFitted
from ope_jax.models.guesses import fit_with_guesses
from ope_jax.models.interface import Annotator, CrossFitting, FirstOf, Fitted, Learner, Remarks, Task
from ope_jax.models.networks.learners import NetworkBehaviorLearner, NetworkQLearner, NetworkRatioLearner
from ope_jax.models.products import ProductLearner, weights_collapse
from ope_jax.models.regression.ridge_q import RidgeQLearner
from ope_jax.models.regression.scikit import ClassifierLearner, Predictor, RegressorLearner
from ope_jax.models.training import Training

ModelOption: TypeAlias = Literal["auto"] | Training | Learner | Predictor | None
MAX_CHOICES = 100_000
TYPICAL = 128  # steps
NO_Q = "Q was not fitted: there are too few independent episodes to cross-fit a network."

ESTIMATED = unassumed(
    NO_CONFOUNDING,
    "The log has no propensities, so its weights rest on an estimated logging policy",
    "weights",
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


class Learners(NamedTuple):
    """None where nothing is to be fitted."""

    behavior: CrossFitting | None
    q: CrossFitting | None
    ratios: CrossFitting | None  # if Q brings none
    smoothing: bool  # a kernel's bandwidth is taken from the log
    guessing: bool  # where weights collapse, models give values by themselves


def choose_learners(
    batch: Batch, task: Task, q: ModelOption, behavior: ModelOption, named: Collection[str] | None = None
) -> Learners:
    """From `evaluate`'s options, with any estimators `named`, and from what any one batch of the log holds."""
    for name, option in {"q": q, "behavior": behavior}.items():
        if isinstance(option, type):
            raise InputError(f"{name} is the class {option.__name__}: pass an instance, {option.__name__}().")
        if not (
            isinstance(option, Training | Learner | None) or (isinstance(option, str) and option == "auto")
        ):
            kind = "a regressor, a model from ope.fit_q" if name == "q" else "a classifier"
            raise InputError(
                f"{name} is {option!r}, which has no method fit: give 'auto', None, {kind}, an ope.Training or an "
                "ope.Learner."
            )
    steps, given = batch.steps, batch.given
    own = isinstance(q, Learner) and not isinstance(q, CrossFitting | Predictor)
    fits_q = q is not None and not given and (steps.observations is not None or own)
    if not fits_q and (isinstance(q, Training | Learner) or (task.continuing and "v_end" not in given)):
        what = "The continuing value needs a fitted Q, which" if task.continuing else "A fitted Q"
        raise InputError(
            f"{what} needs the log's observations, q other than None, and candidates that tell of every action: "
            "choice_ or probs_ columns, ope.ActionProbs, ope.Tabular or ope.Policies."
        )
    direct_only = "q" in given and steps.actions is None
    estimated = not (steps.has_propensities or direct_only)
    if estimated and (behavior is None or steps.actions is None):
        raise InputError(
            "The log has no propensities (behavior_logp). Estimating them needs the logged actions, "
            "and behavior other than None."
        )
    # The user's network for Q knows the observations' shape. Learned ratios are no match for the models' own values.
    ratios = NetworkRatioLearner(Training(q.network if isinstance(q, Training) else None)), ProductLearner()
    if not fits_q and MODEL in (named or ()):
        raise InputError(
            f"The estimator {MODEL!r} needs observations and candidates for evaluate to fit models on."
        )
    # Over one step a marginal ratio is the action's own, and `auto` is `wdr`.
    marginal = task.marginal and (named is not None or steps.lengths.max() > 1)
    return Learners(
        _behavior_learner(behavior) if estimated else None,
        q_learner(q, required=task.continuing) if fits_q else None,
        FirstOf(ratios[named is None :]) if fits_q and marginal and steps.observations is not None else None,
        bool(batch.scoring.smoothed),
        fits_q and (named is None or MODEL in named),
    )


def q_learner(option: ModelOption, required: bool, start: Fitted | None = None) -> CrossFitting:
    """`start` is an earlier model; a network carries on from it."""
    if isinstance(option, Predictor):
        return CrossFitted(RegressorLearner(option), "Q", type(option).__name__)
    if isinstance(option, Learner):
        return option if isinstance(option, CrossFitting) else CrossFitted(option, "Q")
    if isinstance(option, Training) or (start and "convergence" in start.remarks.details):
        return NetworkQLearner(option if isinstance(option, Training) else Training(), start)
    return FirstOf((CountedQLearner(), RidgeQLearner(), NetworkQLearner(required=required)))


def _behavior_learner(option: ModelOption) -> CrossFitting:
    if hasattr(option, "predict_proba"):
        return ClassifierLearner(cast(Predictor, option))
    if isinstance(option, Predictor):
        raise InputError(f"behavior is {option!r}, which has no predict_proba: give a classifier that has.")
    if isinstance(option, Learner):
        return option if isinstance(option, CrossFitting) else CrossFitted(option, "the logging policy")
    if isinstance(option, Training):
        return NetworkBehaviorLearner(option)
    return FirstOf((CountedBehaviorLearner(), NetworkBehaviorLearner()))


@dataclass(frozen=True)
class Models:
    """All that were fitted, as one `Fitted`."""

    scoring: Scoring
    behavior: Fitted
    values: tuple[Fitted, ...]  # Q, then any state ratios
    remarks: Remarks

    def annotate(self, batch: Batch) -> Batch:
        batch = replace(batch, scoring=self.scoring)
        return reduce(lambda so_far, model: model.annotate(so_far), (self.behavior, *self.values), batch)


def fit_models(sample: Batch, learners: Learners, task: Task, earlier: Models | None = None) -> Models:
    """`sample` is the checked log, or a random part of it. `earlier` are for another metric or segment."""
    if earlier:
        sample, behavior = replace(sample, scoring=earlier.scoring), earlier.behavior
    else:
        sample = with_choices(sample, task.seed, estimating=learners.behavior is not None)
        behavior = (
            _fit_behavior(learners.behavior, sample, task)
            if learners.behavior
            else Annotator(lambda batch: batch)
        )
    if learners.q or learners.smoothing:
        sample = with_bandwidth(behavior.annotate(sample))
    guessing = learners.guessing and weights_collapse(sample, task.seed)
    fit = partial(_fit_q, learners.q, sample, task) if learners.q else lambda: None
    q, guesses = fit_with_guesses(fit, sample, task) if guessing else (fit(), Remarks())
    ratios = learners.ratios.fit(sample, task) if q and learners.ratios and not q.remarks.counted else None
    values = tuple(filter(None, (q, ratios)))
    own = Remarks(
        (CONTINUED_BY_MODEL,) * ("v_end" in sample.given),
        (NO_Q,) * bool(learners.q and not q),
        headlines=q.remarks.headlines if q else {},  # where Q failed, ratios are of no use either
    )
    remarks = (
        *(model.remarks for model in (behavior, *values)),
        own,
        guesses,
        _smoothing_remarks(sample.scoring, q),
    )
    return Models(sample.scoring, behavior, values, reduce(Remarks.merge, remarks))


def with_choices(sample: Batch, seed: int, estimating: bool = False) -> Batch:
    """With some typical observations, and the number of discrete actions if it is needed and no candidate tells it."""
    steps, scoring = sample.steps, replace(sample.scoring, seed=seed)
    if sample.candidates.compiled:
        at = np.random.default_rng(0).integers(len(steps.rewards), size=min(TYPICAL, len(steps.rewards)))
        scoring = replace(scoring, typical=take_rows(steps.observations, at))
    whole = estimating and (np.asarray(steps.actions) % 1 == 0).all()  # discrete, whatever their type
    if not scoring.told_choices and (whole if sample.given else scoring.kinds[0].discrete):
        tables = [x for x in (steps.action_mask, steps.behavior_probs) if x is not None]
        count = tables[0].shape[-1] if tables else max(int(np.asarray(steps.actions).max()) + 1, 1)
        scoring = replace(scoring, logged_choices=count)
    return replace(sample, scoring=scoring)


def with_bandwidth(sample: Batch) -> Batch:
    if not sample.scoring.smoothed:
        return sample
    bandwidth = kernel_bandwidth(sample.steps, np.ones(len(sample.steps.rewards), bool))
    return replace(sample, scoring=replace(sample.scoring, bandwidth=bandwidth))


def _fit_behavior(learner: CrossFitting, sample: Batch, task: Task) -> Fitted:
    if (choices := sample.scoring.choices or 0) > MAX_CHOICES:
        raise InputError(f"A logging policy over {choices:,} actions is past the limit of {MAX_CHOICES:,}.")

    def in_range(batch: Batch) -> Batch:
        """The sample set the number of actions, and a later batch may hold another."""
        if choices:
            require_indices(np.asarray(batch.steps.actions), choices, "actions", batch.place)
        return batch

    model = learner.fit(in_range(sample), task)
    assert model is not None
    # Nothing is known of the user's model, so it is taken to err as a network does.
    first = Remarks((ESTIMATED,), weight_error=float(isinstance(learner, CrossFitted)))
    return Annotator(
        lambda batch: _requiring(model, "behavior_logp", in_range(batch)), first.merge(model.remarks)
    )


def _fit_q(learner: CrossFitting, sample: Batch, task: Task) -> Fitted | None:
    if (model := learner.fit(sample, task)) is None:
        return None
    continued = (CONTINUED_BY_TABLE if model.remarks.counted else CONTINUED_BY_MODEL,) * task.continuing
    annotate = partial(_requiring, model, "v_end" if task.continuing else "q")
    return Annotator(annotate, model.remarks.merge(Remarks(continued)))


def _requiring(model: Fitted, name: str, batch: Batch) -> Batch:
    """A model that adds nothing would otherwise pass for one that was used."""
    batch = model.annotate(batch)
    if getattr(batch.steps if name == "behavior_logp" else batch.annotated, name, None) is None:
        method = "with_propensities" if name == "behavior_logp" else "with_values"
        raise InputError(f"The model's annotate gave no {name}: return batch.{method}(...) with it.")
    return batch


def _smoothing_remarks(scoring: Scoring, q: Fitted | None) -> Remarks:
    if scoring.bandwidth is None:
        return Remarks()
    widths = ", ".join(f"{width:.3g}" for width in scoring.bandwidth[:4]) + ", ..." * (
        len(scoring.bandwidth) > 4
    )
    direct = [k for k in scoring.smoothed if q and k not in q.remarks.headlines]
    findings = (
        Finding(
            "It is deterministic with continuous actions, so it has no density ratio. "
            f"Weighted estimates use a Gaussian kernel around its action (bandwidth {widths}, unless it "
            "set its own), which biases them, so nothing in the log bounds the error.",
            Verdict.UNRELIABLE,
            "weights",
            k,
        )
        for k in scoring.smoothed
    )
    return Remarks(
        tuple(findings), (), {"bandwidth": scoring.bandwidth.tolist()}, dict.fromkeys(direct, "dm")
    )
