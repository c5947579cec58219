"""The networks as learners. Flax and optax load only once one is fitted."""

from dataclasses import dataclass, field

import numpy as np

from ope_jax.candidates.batch import Batch
from ope_jax.models.cross_fitting import can_fold
from ope_jax.models.interface import CrossFitting, Fitted, Remarks, Task, remarked
from ope_jax.models.products import ENOUGH_EPISODES, effective_shares
from ope_jax.models.training import Training


@dataclass(frozen=True)
class NetworkQLearner(CrossFitting):
    training: Training = field(default_factory=Training)
    start: Fitted | None = None  # an earlier network to carry on from
    required: bool = True  # else too few episodes give no model, in place of an error

    def fit(self, batch: Batch, task: Task) -> Fitted | None:
        if not (self.required or can_fold(batch.steps, task.seed)):
            return None
        from ope_jax.models.networks.q import NetworkQ, fit_network_q

        return fit_network_q(
            batch, task, self.training, self.start if isinstance(self.start, NetworkQ) else None
        )


@dataclass(frozen=True)
class NetworkBehaviorLearner(CrossFitting):
    training: Training = field(default_factory=Training)

    def fit(self, batch: Batch, task: Task) -> Fitted:
        from ope_jax.models.networks.behavior import fit_network_behavior

        return fit_network_behavior(batch, task, self.training)


@dataclass(frozen=True)
class NetworkRatioLearner(CrossFitting):
    """Where products of ratios collapse."""

    training: Training = field(default_factory=Training)

    def fit(self, batch: Batch, task: Task) -> Fitted | None:
        shares = effective_shares(batch, task.seed)
        enough = shares * len(batch.steps.lengths) >= ENOUGH_EPISODES
        if not can_fold(batch.steps, task.seed) or (enough | np.isnan(shares)).all():
            return None
        from ope_jax.models.networks.ratios import fit_state_ratios

        # Where the products are enough, an interval that holds is worth more than a narrower one that may not.
        headlines = dict.fromkeys(np.flatnonzero(enough).tolist(), "wdr")
        return remarked(fit_state_ratios(batch, task, self.training), Remarks(headlines=headlines))
