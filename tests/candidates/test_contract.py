"""What every form of candidates must do. A new form joins `FORMS`."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ope_jax as ope
from ope_jax.candidates.batch import join_batches
from ope_jax.candidates.chosen_actions import ChosenActions
from ope_jax.candidates.interface import Candidates, Query, Reach, Situations
from ope_jax.candidates.mixed import Mixed
from ope_jax.candidates.probabilities import StepProbs
from ope_jax.candidates.scores import StepScores
from ope_jax.candidates.step_distributions import StepDistributions
from ope_jax.core.episodes import real_steps
from ope_jax.evaluation.batches import as_batch
from ope_jax.worlds.catalog import random_mdp, random_policy

COUNT, STATES, ACTIONS = 3, 5, 3


def logit_policy(table, observations):
    return ope.Categorical(probs=table[observations])


def chosen(tables, episodes):
    return np.log(tables[:, episodes.observations, episodes.actions])


# From tables [K, S, A] and a log, the same policies in that form.
FORMS = {
    ope.Scores: lambda tables, log: ope.Scores(chosen(tables, log)),
    ope.ActionProbs: lambda tables, log: ope.ActionProbs(tables[:, log.observations]),
    ope.Tabular: lambda tables, log: ope.Tabular(tables),
    StepDistributions: lambda tables, log: StepDistributions(
        ope.Categorical(probs=tables[:, log.observations])
    ),
    Mixed: lambda tables, log: Mixed(
        (ope.Tabular(tables[:1]), ope.ActionProbs(tables[1:, log.observations]))
    ),
    ope.Policies: lambda tables, log: ope.Policies(logit_policy, tables),
}
FLAT = {StepScores, StepProbs, ChosenActions}  # what `take` and the reader make; see also tests/analysts
every_form = pytest.mark.parametrize("form", FORMS, ids=lambda form: form.__name__)


def setting(form, seed=0):
    world = random_mdp(seed, states=STATES - 1, actions=ACTIONS, horizon=6, stop=0.2)
    tables = np.stack([random_policy(world, seed + k, 0.5) for k in range(COUNT)])
    episodes = world.sample(random_policy(world, seed + 9, 0.2), 60, seed)
    return episodes, FORMS[form](tables, episodes), tables


def test_every_form_is_in_this_suite():
    def leaves(base):
        return {leaf for each in base.__subclasses__() for leaf in leaves(each)} or {base}

    assert leaves(Candidates) == {*FORMS, *FLAT}


@every_form
def test_it_is_a_pytree_that_describes_and_scores_itself_under_jit(form):
    episodes, candidates, tables = setting(form)
    assert candidates.count == len(candidates.describe(episodes)) == COUNT
    real, expected = real_steps(episodes), chosen(tables, episodes)
    np.testing.assert_allclose(
        jax.jit(ope.score)(episodes, candidates).logp[:, real], expected[:, real], atol=1e-5
    )
    choices = candidates.choose(Situations.of(episodes, real), Query())
    np.testing.assert_allclose(choices.logp, np.where(real, expected, 0), atol=1e-5)


@every_form
@given(st.integers(0, 20), st.lists(st.integers(0, 59), min_size=1, max_size=9))
def test_any_episodes_taken_and_joined_score_as_in_the_whole(form, seed, rows):
    episodes, candidates, tables = setting(form, seed)
    batch = as_batch(episodes, candidates)
    part = join_batches([batch.take(np.array(rows)), batch.take(np.arange(2))])
    np.testing.assert_allclose(part.scores.logp, chosen(tables, part.steps), atol=1e-5)
    padded = part.steps.to_episodes()
    again = ope.score(padded, part.candidates.for_episodes(part.steps))
    np.testing.assert_allclose(part.steps.unpad(again.logp, 1), part.scores.logp, atol=1e-5)


@every_form
def test_it_tells_as_much_as_its_reach_says(form):
    episodes, candidates, tables = setting(form)
    batch, other = as_batch(episodes, candidates), as_batch(*setting(form, 1)[:2])
    if candidates.reach == Reach.LOGGED_ACTIONS:
        with pytest.raises(ope.InputError, match="whole distributions"):
            batch.action_probs()
        return
    if candidates.reach == Reach.ANY_STATE:
        batch = replace(batch, steps=other.steps)
    np.testing.assert_allclose(batch.action_probs(), tables[:, batch.steps.observations], atol=1e-5)


@every_form
def test_actions_that_the_logger_never_takes_are_counted(form):
    episodes, candidates, tables = setting(form)
    never = np.arange(ACTIONS) == (episodes.actions[..., None] + 1) % ACTIONS
    episodes = replace(episodes, behavior_logp=None, behavior_probs=np.where(never, 0, 0.5))
    missed = (tables[:, episodes.observations] * never).sum(-1) * real_steps(episodes)
    for scores in ope.score(episodes, candidates), as_batch(episodes, candidates).scores:
        if candidates.reach == Reach.LOGGED_ACTIONS:
            assert scores.uncovered is None
        else:
            np.testing.assert_allclose(scores.uncovered, 1 - (1 - missed).prod(-1), atol=1e-5)


@every_form
def test_a_log_that_it_does_not_fit_is_refused(form):
    episodes, candidates, _ = setting(form)
    other = replace(jax.tree.map(lambda x: x[:7], episodes), observations=None)
    for call in ope.score, partial(ope.evaluate, gamma=1):
        with pytest.raises(ope.InputError, match=r"shape|observations"):
            call(other, candidates)


@every_form
def test_evaluate_gives_the_value_of_the_formula(form):
    episodes, candidates, tables = setting(form)
    real = real_steps(episodes)
    weights = np.exp(np.where(real, chosen(tables, episodes) - episodes.behavior_logp, 0).sum(-1))
    found = ope.evaluate(episodes, candidates, gamma=1, q=None).evidence.estimates.value["is"]
    np.testing.assert_allclose(found, (weights * (episodes.rewards * real).sum(1)).mean(1), 1e-5)
