"""What every learner and its model must do. A new learner joins `LEARNERS`."""

import json
from dataclasses import dataclass, replace

import numpy as np
import pytest
from sklearn.linear_model import LinearRegression, LogisticRegression

import ope_jax as ope
from ope_jax.core.findings import Finding
from ope_jax.evaluation.batches import as_batches
from ope_jax.models.automatic import q_learner
from ope_jax.models.counts.behavior import CountedBehaviorLearner
from ope_jax.models.counts.q import CountedQLearner
from ope_jax.models.cross_fitting import CrossFitted
from ope_jax.models.interface import Annotator, CrossFitting, FirstOf
from ope_jax.models.networks.learners import NetworkBehaviorLearner, NetworkQLearner, NetworkRatioLearner
from ope_jax.models.products import ProductLearner
from ope_jax.models.regression.ridge_q import RidgeQLearner
from ope_jax.models.regression.scikit import ClassifierLearner, RegressorLearner
from ope_jax.worlds.catalog import mixtures, random_mdp, random_policy
from tests.fitting import annotated

WORLD = random_mdp(1, states=4, actions=2, horizon=2)
BEHAVIOR = random_policy(WORLD, 1, 0.5)
TABLES = mixtures(BEHAVIOR, random_policy(WORLD, 2, 2), [0, 1])
TASK = ope.Task(0.9)


class Memoriser:
    """The worst case for cross-fitting: it knows every reward that it was shown."""

    def fit(self, batch, task):
        return MemorisedQ(frozenset(batch.steps.rewards))


@dataclass
class MemorisedQ:
    seen: frozenset

    def annotate(self, batch):
        q = np.array([reward in self.seen for reward in batch.steps.rewards], float)
        return batch.with_values(q, q)


class Shares:
    """The logging policy, as one distribution for all states."""

    def fit(self, batch, task):
        shares = np.bincount(batch.steps.actions) / len(batch.steps.actions)
        return Annotator(lambda batch: batch.with_propensities(np.log(shares[batch.steps.actions])))


QUICK = ope.Training(max_updates=64)
# The learner, and what it adds.
LEARNERS = {
    CountedQLearner: (CountedQLearner(), "q"),
    NetworkQLearner: (NetworkQLearner(QUICK), "q"),
    FirstOf: (q_learner("auto", required=False), "q"),
    CrossFitted: (CrossFitted(Shares(), "the logging policy"), "behavior_logp"),
    ope.QModel: (None, "q"),
    CountedBehaviorLearner: (CountedBehaviorLearner(), "behavior_logp"),
    NetworkBehaviorLearner: (NetworkBehaviorLearner(QUICK), "behavior_logp"),
    NetworkRatioLearner: (NetworkRatioLearner(QUICK), "log_marginal"),
    ProductLearner: (ProductLearner(), "log_marginal"),
    RidgeQLearner: (RidgeQLearner(), "q"),
    ClassifierLearner: (ClassifierLearner(LogisticRegression()), "behavior_logp"),
    RegressorLearner: (CrossFitted(RegressorLearner(LinearRegression()), "Q"), "q"),
}


def noisy_log(count=48):
    episodes = WORLD.sample(BEHAVIOR, count, 0)
    return replace(episodes, rewards=episodes.rewards + np.random.default_rng(0).normal(size=(count, 2)))


def keyed(episodes):
    return as_batches(episodes, ope.Tabular(TABLES)).with_keys().first


def added(batch, name):
    return batch.steps.behavior_logp[None] if name == "behavior_logp" else getattr(batch.scores, name)


@pytest.fixture(scope="module", params=LEARNERS, ids=lambda kind: kind.__name__)
def fitted(request):
    learner, name = LEARNERS[request.param]
    learner = learner or ope.fit_q(noisy_log(), ope.Tabular(TABLES), gamma=TASK.gamma)
    batch = keyed(replace(noisy_log(), behavior_logp=None) if name == "behavior_logp" else noisy_log())
    batch = batch.openings() if request.param is RidgeQLearner else batch
    return learner, learner.fit(batch, TASK), batch, name


def test_every_learner_is_in_this_suite():
    assert set(CrossFitting.__subclasses__()) <= set(LEARNERS)


def test_it_adds_finite_numbers_and_changes_nothing_else(fitted):
    _, model, batch, name = fitted
    rewards, found = batch.steps.rewards.copy(), model.annotate(batch)
    assert added(found, name).shape[1:] == rewards.shape and np.isfinite(added(found, name)).all()
    assert batch.annotated is None and (batch.steps.rewards == rewards).all()
    np.testing.assert_array_equal(found.steps.rewards, rewards)
    np.testing.assert_allclose(found.scores.logp, batch.scores.logp, atol=1e-6)
    assert all(isinstance(finding, Finding) for finding in model.remarks.findings)
    json.dumps([model.remarks.notes, dict(model.remarks.details)], allow_nan=False)


def test_episodes_get_the_same_in_any_batch(fitted):
    _, model, batch, name = fitted
    whole = added(model.annotate(batch), name)
    for rows in np.array([5]), np.arange(40)[::-3]:
        part = added(model.annotate(batch.take(rows)), name)
        np.testing.assert_allclose(part, whole[:, batch.steps.where(rows)], atol=1e-5)


def test_the_fit_does_not_depend_on_the_order_of_the_log(fitted):
    learner, model, batch, name = fitted
    again = learner.fit(batch.take(np.arange(48)[::-1]), TASK)
    np.testing.assert_allclose(
        added(again.annotate(batch), name), added(model.annotate(batch), name), atol=1e-5
    )


def test_it_does_not_read_the_rewards_of_what_it_annotates(fitted):
    _, model, batch, name = fitted
    other = replace(batch, steps=replace(batch.steps, rewards=batch.steps.rewards + 7))
    np.testing.assert_array_equal(added(model.annotate(other), name), added(model.annotate(batch), name))


def test_a_users_learner_never_annotates_what_it_was_fitted_on():
    episodes = noisy_log(200)
    for log in episodes, replace(episodes, observations=None, final_observations=None):
        batch, remarks = annotated(log, ope.ActionProbs(TABLES[:, episodes.observations]), q=Memoriser())
        assert not batch.scores.q.any() and "Q was fitted by Memoriser" in remarks.notes[0]
    found = ope.evaluate([episodes], ope.Tabular(TABLES), gamma=1, q=Memoriser()).evidence.estimates.value
    np.testing.assert_allclose(found["dr"], found["pdis"])  # as it must be with Q = 0


def test_a_users_propensities_rest_on_no_confounding():
    episodes = replace(WORLD.sample(np.full_like(BEHAVIOR, 0.5), 4000, 0), behavior_logp=None)
    report = ope.evaluate(episodes, ope.Tabular(TABLES), gamma=1, q=None, behavior=Shares()).to_dict()
    for candidate, truth in zip(report["candidates"], WORLD.values(TABLES, 1), strict=True):
        assert candidate["rests_on"] == ["no_confounding"] and candidate["lower"] < truth < candidate["upper"]


@pytest.mark.parametrize(
    ("annotate", "message"),
    [
        (None, r"Faulty\.fit must return an object with a method annotate"),
        (lambda batch: None, r"must return batch\.with_values"),
        (lambda batch: batch, "gave no q"),
        (
            lambda batch: batch.with_values(np.zeros((5, 3)), np.zeros(3)),
            r"q has shape \(5, 3\); expected \(2, ",
        ),
    ],
)
def test_a_faulty_learner_is_told_what_is_wrong(annotate, message):
    class Faulty:
        def fit(self, batch, task):
            return annotate and Annotator(annotate)

    with pytest.raises(ope.InputError, match=message):
        ope.evaluate(noisy_log(), ope.Tabular(TABLES), gamma=1, q=Faulty())
