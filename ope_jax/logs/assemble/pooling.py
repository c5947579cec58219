"""Several loggers as one: their mixture (Agarwal et al. 2017), whose weights vary less than each one's own."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ope_jax.core.checks import Place, require, require_agreement
from ope_jax.core.errors import InputError, suggest
from ope_jax.core.steps import Steps
from ope_jax.logs.assemble.policy_columns import PolicyColumns
from ope_jax.logs.formats.values import Text
from ope_jax.models.products import running_sums

ALARM = 5.0  # standard errors


def pooled(
    steps: Steps, loggers: Text, policies: Mapping[str, PolicyColumns], title: str, place: Place
) -> Steps:
    """`loggers` [N] names the policy that logged each episode."""
    for name in set(loggers.labels) - policies.keys():
        raise InputError(
            f"To pool the loggers in {title}, {name!r} needs a column such as prob_{name}, with its probability of "
            f"every row's action: {suggest(name, policies) if policies else 'there is no such column.'}"
        )
    rows = len(steps.rewards)
    logp = np.stack([policies[name].write_logp(steps.actions, np.empty(rows)) for name in loggers.labels])
    own = logp[loggers.codes[steps.episode], np.arange(rows)]
    require(
        own > -np.inf,
        np.exp(own),
        "Its logger's probability",
        place,
        "the action was taken, so it is above 0",
    )
    if steps.behavior_logp is not None:
        require_agreement(
            own, True, np.exp(steps.behavior_logp), "Its logger's column", "the propensity", place
        )
    if steps.observations is not None:
        require_even(loggers, steps.observations[steps.starts], title)
    shares = np.bincount(loggers.codes, steps.weights) / steps.step_weights[steps.starts].sum()
    # The chance of each history under the mixture; a step's is its ratio to the one before.
    history = np.logaddexp.reduce(np.log(shares)[:, None] + running_sums(steps, logp))
    mixed = history - np.where(steps.step > 0, np.roll(history, 1), 0)
    return replace(steps, behavior_logp=mixed, behavior_probs=None)


def require_even(loggers: Text, starts: np.ndarray, title: str) -> None:
    """One mixture is right only if the loggers were dealt the same kinds of episode."""
    flat = starts.reshape(len(starts), -1)
    for code, name in enumerate(loggers.labels):
        own = loggers.codes == code
        error = flat.std(0, dtype=float) * np.sqrt(1 / own.sum() - 1 / len(own))
        if (np.abs(flat[own].mean(0, dtype=float) - flat.mean(0, dtype=float)) > ALARM * error + 1e-9).any():
            raise InputError(
                f"The loggers in {title} cannot be pooled: {name!r} was given other kinds of episode than the rest. "
                "Leave pool out, and give each row its own logger's probability as behavior_prob."
            )
