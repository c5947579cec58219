"""`ope-jax demo`: a simulated log, and estimates beside the truth."""

import argparse
import json
from dataclasses import replace
from typing import Any

import numpy as np

from ope_jax.candidates.probabilities import Tabular
from ope_jax.cli.output import check_targets, deliver
from ope_jax.core.errors import InputError
from ope_jax.core.findings import COMPLETE_STATE
from ope_jax.evaluation.evaluate import evaluate
from ope_jax.report.text import numbers
from ope_jax.worlds.catalog import mixtures, random_mdp, random_policy
from ope_jax.worlds.tabular import TabularWorld

GAMMA = 0.95
EPISODES = 2000
HORIZON = 15
SHARES = np.array([0.05, 0.1, 0.2, 0.3, 0.4, 0.6, 0.8, 1.0])
COMPARED = ("better 10%", "better 30%", "better 80%")

INTRODUCTION = f"""\
A simulated task: 12 states, 4 actions, up to {HORIZON} steps. The logging policy never takes the last action.
Each candidate moves part of the way from the logging policy to another: 'better 20%' goes a fifth of the way
to a good one, and 'untried' goes to the action never logged. The true values come from solving the task.
ESS is the effective number of episodes behind the weights. 'by' names the estimator: wdr corrects a model by
whole histories, and mdr by states alone, which holds up where the ESS does not. That needs the observation to
be the whole state; here it is, so the demo passes assume=["complete_state"].
"""


def run(arguments: argparse.Namespace) -> None:
    settings = vars(arguments)
    check_targets(settings)
    if arguments.seed < 0:
        raise InputError(f"seed is {arguments.seed}; expected 0 or more.")
    world = random_mdp(seed=1, states=12, actions=4, horizon=HORIZON, stop=0.02)
    behavior = _without_last(random_policy(world, seed=2, sharpness=0.5))
    names, policies = _candidates(world, behavior)
    episodes = world.sample(behavior, EPISODES, arguments.seed)
    episodes = replace(episodes, behavior_probs=behavior[episodes.observations])
    options: dict[str, Any] = {"names": names, "assume": [COMPLETE_STATE], "seed": arguments.seed}
    report = evaluate(episodes, Tabular(policies), gamma=GAMMA, **options)
    truth = world.values(policies, GAMMA).tolist()

    def with_truth() -> str:
        result = report.to_dict()
        for candidate, value in zip(result["candidates"], truth, strict=True):
            candidate["true_value"] = value
        return json.dumps(result, indent=2, allow_nan=False)

    def text() -> str:
        comparison = _by_estimator(report.to_dict()["candidates"], truth)
        return f"{INTRODUCTION}\n{report.table(truth=truth)}\n\n{comparison}"

    deliver(report, settings, text, with_truth)


def _by_estimator(candidates: list[dict[str, Any]], truth: list[float]) -> str:
    lines = ["A few of them by weights alone (wpdis), by the Q-model alone (dm), and doubly robust (dr):", ""]
    lines.append(f"{'candidate':<13}{'true':>6}  {'by':<6}{'value':>7}{'95% interval':>18}  verdict")
    for candidate, value in zip(candidates, truth, strict=True):
        if candidate["name"] in COMPARED:
            for i, estimator in enumerate(("wpdis", "dm", "dr")):
                estimate = candidate["estimates"][estimator]
                lead = "" if i else f"{candidate['name']:<13}{value:>6.3f}"
                figure, interval = numbers(estimate)
                lines.append(f"{lead:<21}{estimator:<6}{figure:>7}{interval:>18}  {estimate['verdict']}")
    return "\n".join(lines)


def _without_last(policy: np.ndarray) -> np.ndarray:
    kept = policy * (np.arange(policy.shape[1]) < policy.shape[1] - 1)
    return kept / kept.sum(1, keepdims=True)


def _candidates(world: TabularWorld, behavior: np.ndarray) -> tuple[list[str], np.ndarray]:
    """Lines of policies that start at the logging policy, from near to far."""
    q = world.q_values(behavior[None], GAMMA)[0, 0, :, :-1]
    always = np.eye(behavior.shape[1])
    lines = {
        "better": (always[q.argmax(1)], SHARES),
        "worse": (always[q.argmin(1)], SHARES),
        "other": (_without_last(random_policy(world, seed=3, sharpness=3)), SHARES),
        "untried": (always[-1], np.array([0.1, 0.5])),
    }
    names = [f"{line} {share:.0%}" for line, (_, shares) in lines.items() for share in shares]
    return names, np.concatenate([mixtures(behavior, target, shares) for target, shares in lines.values()])
