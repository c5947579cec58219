"""A fitted Q-model as users hold it, whichever kind it is."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from ope_jax.candidates.scores import ActionProbs, Scores, map_logged
from ope_jax.core.checks import check_gamma, check_steps
from ope_jax.core.episode_keys import Keyer
from ope_jax.core.episodes import PER_STEP, Episodes
from ope_jax.core.errors import InputError
from ope_jax.core.findings import Finding
from ope_jax.core.steps import Steps
from ope_jax.evaluation.batches import Batch, Source
from ope_jax.logs.log import Log
from ope_jax.models.choices import Chooser
from ope_jax.models.counts.q import CountedQ, fit_counted_q
from ope_jax.models.cross_fitting import can_fold
from ope_jax.models.logged import with_logged_propensities
from ope_jax.models.training import ModelOptions, Training

if TYPE_CHECKING:
    from ope_jax.models.networks.q import NetworkQ


FINGERPRINT_STEPS = 2**14
SAME = 1e-4


class Fingerprint(NamedTuple):
    """What the candidates did on some of the episodes that a model was fitted on."""

    steps: Steps
    bandwidth: np.ndarray | None
    logp: np.ndarray  # [K, T]

    def agrees(self, steps: Steps, candidates: Any, chooser: Chooser) -> bool:
        """Whether `candidates`, as given for `steps`, do the same."""
        seen, expected = self.steps, self.logp
        if isinstance(candidates, ActionProbs):  # known only on the episodes that both logs hold
            _, ours, theirs = np.intersect1d(seen.ids, steps.ids, return_indices=True)
            expected, at = expected[:, seen.where(ours)], steps.where(theirs)
            seen, candidates = steps.take(theirs), map_logged(candidates, lambda x: x[:, at])
        chooser = replace(chooser, bandwidth=self.bandwidth)
        found = chooser.scores(seen, candidates).logp if expected.size else expected
        return bool(np.allclose(found, expected, SAME, SAME, equal_nan=True))


@dataclass(frozen=True, repr=False)
class QModel:
    """Cross-fitted Q for K candidates, from `fit_q`.

    Attributes:
        values: [K] the direct method's estimate on the log it was fitted on; NaN where the fit failed.
    """

    fitted: "NetworkQ | CountedQ"
    options: ModelOptions
    fingerprint: Fingerprint | None = None
    values: np.ndarray | None = None

    @property
    def findings(self) -> list[Finding]:
        """What went wrong, such as a candidate whose fit has not converged. Empty if nothing did."""
        return self.fitted.findings

    @property
    def convergence(self) -> dict[str, list[Any]] | None:
        """The "updates" so far, and each candidate's held-out "loss" and "value" then. None for a table."""
        return None if isinstance(self.fitted, CountedQ) else self.fitted.convergence

    def score(self, episodes: Episodes | Log, candidates: Any = None) -> Scores:
        """`ope.score` with q and v filled in, ready for `ope.estimate`."""
        batch, chooser = _checked(episodes, candidates, self.options.seed)
        steps, flat = batch.steps, batch.candidates
        self.require_fit_for(len(chooser.kinds), self.options)
        self.require_candidates(steps, flat, chooser)
        scores = self.fitted.scores(steps, flat, chooser)
        episodes = episodes.episodes if isinstance(episodes, Log) else episodes
        (count, horizon), rows = np.shape(episodes.rewards), np.flatnonzero(episodes.lengths)

        def spread(values: np.ndarray, shape: tuple[int, ...], *index: np.ndarray) -> np.ndarray:
            padded = np.zeros((len(values), *shape), values.dtype)
            np.moveaxis(padded, 0, -1)[index] = values.T
            return padded

        return map_logged(
            scores,
            lambda x: spread(x, (count, horizon), rows[steps.episode], steps.step),
            lambda x: spread(x, (count,), rows),
        )

    def require_fit_for(self, count: int, options: ModelOptions) -> None:
        if count != len(self.fitted.failed):
            raise InputError(f"Q was fitted for {len(self.fitted.failed)} candidates, not {count}.")
        for name in ("gamma", "continuing"):
            fitted, asked = getattr(self.options, name), getattr(options, name)
            if fitted != asked:
                raise InputError(f"Q was fitted with {name}={fitted}, not {asked}.")

    def require_candidates(self, steps: Steps, candidates: Any, chooser: Chooser) -> None:
        """Refuse candidates that act unlike those it was fitted for."""
        table = self.fitted if isinstance(self.fitted, CountedQ) else None
        same = table is None or table.is_for(steps, chooser.scores(steps, candidates).logp)
        if not (same and self.fingerprint and self.fingerprint.agrees(steps, candidates, chooser)):
            raise InputError("The given Q was fitted for other candidates. Refit it with ope.fit_q.")

    def __repr__(self) -> str:
        kind = "table" if isinstance(self.fitted, CountedQ) else "network"
        return (
            f"QModel({kind}, gamma={self.options.gamma}, values={self.values}, {len(self.findings)} findings)"
        )


def fit_q(
    episodes: Episodes | Log,
    candidates: Any = None,
    *,
    gamma: float,
    continuing: bool = False,
    training: Training | None = None,
    start: QModel | None = None,
    seed: int = 0,
    progress: bool = False,
) -> QModel:
    """Fitted Q evaluation of all candidates at once: exact counts for integer states, or else a network.

    The result depends on the arguments alone, and none is changed. Given an earlier model as `start`, a
    network carries on from it, with the same folds, and needs fewer updates. `training` asks for a network.
    """
    check_gamma(gamma)
    if not isinstance(training, Training | None) or not isinstance(start, QModel | None):
        raise InputError("training must be an ope.Training, and start a model from ope.fit_q.")
    seed = start.options.seed if start else seed
    options = ModelOptions(gamma, training or "auto", None, continuing, seed, progress)
    batch, chooser = _checked(episodes, candidates, seed)
    steps, flat = batch.steps, batch.candidates
    if start:
        start.require_fit_for(len(chooser.kinds), options)
    model = fit_steps(steps, flat, chooser, options, start, required=True)
    assert model is not None
    fields = {name: jax.tree.map(lambda x: x[steps.starts], getattr(steps, name)) for name in PER_STEP}
    openings = replace(steps, lengths=np.ones_like(steps.lengths), **fields)
    v = model.fitted.scores(openings, map_logged(flat, lambda x: x[:, steps.starts]), chooser).v
    some = batch.random_part(FINGERPRINT_STEPS)
    fingerprint = Fingerprint(some.steps, chooser.bandwidth, chooser.scores(some.steps, some.candidates).logp)
    return replace(model, fingerprint=fingerprint, values=np.average(np.asarray(v), 1, steps.weights))


def fit_steps(
    steps: Steps,
    candidates: Any,
    chooser: Chooser,
    options: ModelOptions,
    start: QModel | None = None,
    required: bool = False,
) -> QModel | None:
    """None if there are too few episodes for a network, unless one is `required`."""
    if steps.observations is None:
        raise InputError("Fitting Q needs the log's observations.")
    earlier = None if start is None or isinstance(start.fitted, CountedQ) else start.fitted
    fitted: NetworkQ | CountedQ | None = None
    if not isinstance(options.q, Training) and earlier is None:
        fitted = fit_counted_q(steps, candidates, chooser, options)
    if fitted is None and (required or can_fold(steps, options.seed)):
        from ope_jax.models.networks.q import fit_network_q  # flax and optax load only when they are needed

        fitted = fit_network_q(steps, candidates, chooser, options, earlier)
    return None if fitted is None else QModel(fitted, options)


def _checked(episodes: Episodes | Log, candidates: Any, seed: int) -> tuple[Batch, Chooser]:
    """The log and the candidates as flat steps."""
    if not isinstance(episodes, Episodes | Log):
        raise InputError(f"Expected ope.Episodes or a log from ope.read, got {type(episodes).__name__}.")
    (batch,) = Source(episodes, candidates)
    if isinstance(batch.candidates, Scores):
        raise InputError("Q needs each candidate's whole distribution: ope.ActionProbs, Tabular or Policies.")
    check_steps(batch.steps, batch.ids)
    chooser = Chooser.of(batch.steps, batch.candidates, seed)
    chooser.check(batch.steps, batch.candidates)
    steps = with_logged_propensities(Keyer()(batch.steps))
    return replace(batch, steps=steps), chooser.with_bandwidth(steps)
