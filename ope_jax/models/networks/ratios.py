"""How much likelier each state is at each step under a candidate, by fitted iteration forward in time.

The ratio obeys w_0 = 1 and w_t+1(s') = E[w_t(s) rho | s'] over logged steps. A network gives log w, and the
Poisson loss makes it that mean.
"""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from ope_jax.candidates.batch import Batch
from ope_jax.candidates.scores import is_broken
from ope_jax.core.arrays import Array, PyTree, divide
from ope_jax.core.blockwise import block_size, blockwise, take_rows
from ope_jax.core.findings import MODEL, Finding, Verdict
from ope_jax.models.cross_fitting import fitting_rows, fold_steps
from ope_jax.models.features import StateCoder, input_width, time_features
from ope_jax.models.interface import Remarks, Task
from ope_jax.models.networks.trainer import History, Objective, train
from ope_jax.models.networks.trunk import Arrays, Network, as_network, initial_params, predict
from ope_jax.models.products import action_ratios, log_ratios
from ope_jax.models.returns import relative_weights
from ope_jax.models.training import Training

TRACE_DECAY = 0.7
MOST_LOG = 5.0  # a state this much likelier than in the log is too rare there to be learnt
MOST_TARGET = 1e3
ROUNDS = 24

LEARNT_RATIOS = Finding(
    "Its importance weights collapse, so it rests on learned state ratios, whose own error the interval leaves "
    "out. Take it as a guess; for an interval that holds, log with a policy nearer to it.",
    Verdict.UNRELIABLE,
    "marginal",
    rests_on=MODEL,
)


def _examples(outputs: Array, window: Arrays) -> tuple[Arrays, Arrays]:
    """target_t+1 = rho w_t + c (target_t - w_t), with c = lambda min(1, rho), which cancels errors in w_t."""
    first, weight = window["facts"][..., :1] > 0, window["facts"][1:, :, 1:]
    fitted = jnp.where(first, 1, jnp.exp(jnp.minimum(outputs[..., 0], MOST_LOG)))
    # rho has mean 1. Its chance departure from that in one log would compound at every step.
    mass = fitted * window["facts"][..., 1:]
    ratios = window["ratio"] * divide(mass.sum((0, 1)), (mass * window["ratio"]).sum((0, 1)))

    def onward(target: jax.Array, now: tuple[Array, Array, Array]) -> tuple[jax.Array, Array]:
        ratio, fitted, opens = now
        later = ratio * fitted + TRACE_DECAY * jnp.minimum(ratio, 1) * (target - fitted)
        later = jnp.where(opens, 1, jnp.minimum(later, MOST_TARGET))
        return later, later

    target = jax.lax.scan(onward, fitted[0], (ratios[:-1], fitted[:-1], first[1:]))[1]
    examples = {"inputs": window["inputs"][1:], "target": target, "weight": weight}
    return examples, {"loss": _loss(outputs[1:], examples).mean(0)}


def _loss(outputs: Array, example: Arrays) -> Array:
    log = outputs[..., 0]
    capped = jnp.minimum(log, MOST_LOG)
    # Past the cap the loss goes on rising, but not exponentially.
    return example["weight"] * (jnp.exp(capped) * (1 + log - capped) - example["target"] * capped)


RATIOS = Objective(_examples, _loss, prior=5.0, first=1)


@dataclass(frozen=True)
class StateRatios:
    network: Network
    params: list[PyTree]
    coder: StateCoder
    seed: int
    remarks = Remarks((LEARNT_RATIOS,))

    def annotate(self, batch: Batch) -> Batch:
        steps = batch.steps

        def in_block(fold: int, at: np.ndarray) -> np.ndarray:
            inputs = self.coder(take_rows(steps.observations, at), steps.step[at])
            return np.minimum(
                np.asarray(predict(self.network, self.params[fold], {"inputs": inputs}))[..., 0].T, MOST_LOG
            )

        later = [rows[steps.step[rows] > 0] for rows in fold_steps(steps, self.seed)]
        ratios, size = log_ratios(batch.scores.logp, steps), block_size(steps.observations, batch.count)
        with np.errstate(invalid="ignore"):
            ratios += blockwise(in_block, later, size, len(steps.rewards), np.float32)
        return batch.with_scores(log_marginal=ratios)


def fit_state_ratios(batch: Batch, task: Task, settings: Training) -> StateRatios:
    network, count = as_network(settings.network), batch.count
    times = time_features(int(batch.steps.lengths.max()), task.gamma)
    batch = batch.take(
        fitting_rows(batch.steps, input_width(batch.steps.observations) + 3 * count, task.seed)
    )
    steps = batch.steps
    coder = StateCoder.fit(steps.observations, times)
    logp = np.ascontiguousarray(batch.scores.logp.T, np.float32)
    usable = np.asarray(~is_broken(logp).any(0))
    logp[:, ~usable] = -np.inf
    data = {
        "inputs": coder(steps.observations, steps.step),
        "ratio": action_ratios(logp, steps, batch.scoring.choices is not None),
        "facts": np.column_stack([steps.step == 0, relative_weights(steps)]).astype(np.float32),
    }
    params = initial_params(network, coder.width, count, 1, task.seed)
    label = "Fitting state ratios" if task.progress else None
    rule = partial(_after, ROUNDS)
    params, _ = train(RATIOS, data, steps, params, rule, settings, task.seed, label, usable)
    return StateRatios(network, params, coder, task.seed)


def _after(rounds: int, history: History) -> np.ndarray:
    loss = history.held_out["loss"]
    return np.full(loss.shape[1], len(loss) >= rounds)
