"""An independent statement of the estimators: float64 loops, in plain ratios, sharing no code with the package."""

import numpy as np

import ope_jax as ope

SEVEN = ("is", "wis", "pdis", "wpdis", "dm", "dr", "wdr")


def reference(episodes, scores, k, gamma, counts=None):
    """The seven values of candidate `k`, with each episode counted `counts` times."""
    count, horizon = episodes.rewards.shape
    u = np.ones(count) if episodes.weights is None else np.asarray(episodes.weights, float)
    u = u if counts is None else u * counts
    w, r, delta = np.zeros((3, count, horizon))
    for n, length in enumerate(episodes.lengths):
        weight = 1.0
        for t in range(horizon):
            if t < length:
                weight *= np.exp(float(scores.logp[k, n, t]) - float(episodes.behavior_logp[n, t]))
                r[n, t] = episodes.rewards[n, t]
                after = scores.v[k, n, t + 1] if t + 1 < length else 0.0
                delta[n, t] = r[n, t] + gamma * after - scores.q[k, n, t]
            w[n, t] = u[n] * weight
    g = gamma ** np.arange(horizon)
    dm = u @ scores.v[k, :, 0] / u.sum()
    return {
        "is": w[:, -1] @ (r @ g) / u.sum(),
        "wis": w[:, -1] @ (r @ g) / w[:, -1].sum(),
        "pdis": (w * r).sum(0) @ g / u.sum(),
        "wpdis": (w * r).sum(0) / w.sum(0) @ g,
        "dm": dm,
        "dr": dm + (w * delta).sum(0) @ g / u.sum(),
        "wdr": dm + (w * delta).sum(0) / w.sum(0) @ g,
    }


def reference_influence(episodes, scores, k, gamma):
    """[N] by estimator: the numerical derivative of the value in each episode's count."""
    bumps = 1e-6 * np.eye(len(episodes.lengths))
    up, down = ([reference(episodes, scores, k, gamma, 1 + sign * b) for b in bumps] for sign in (1, -1))
    return {
        name: np.array([(a[name] - b[name]) / 2e-6 for a, b in zip(up, down, strict=True)]) for name in SEVEN
    }


def random_log(seed, count=20, horizon=6, candidates=3, spread=0.3, padding=np.nan, weighted=False):
    """Ragged episodes and their scores, with `padding` in every padded cell."""
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, horizon + 1, count)
    real = np.arange(horizon) < lengths[:, None]
    mu = np.log(rng.uniform(0.2, 0.6, (count, horizon)))
    shape = (candidates, count, horizon)
    logp = mu + spread * rng.normal(size=shape) - spread**2 / 2
    rewards, mu, logp, q, v = (
        np.where(real, x, padding)
        for x in (rng.normal(1, 1, mu.shape), mu, logp, *rng.normal(1, 1, (2, *shape)))
    )
    weights = rng.uniform(1, 4, count) if weighted else None
    return ope.Episodes(rewards, lengths, mu, weights=weights), ope.Scores(logp, q, v)


def from_ratios(ratios, rewards, q=None, v=None, **fields):
    """One candidate from lists of per-step ratios and rewards, an inner list an episode."""
    horizon = max(map(len, rewards))

    def pad(rows):
        return np.array([[*row, *[np.nan] * (horizon - len(row))] for row in rows], float)

    with np.errstate(divide="ignore"):
        logp = np.log(pad(ratios))
    episodes = ope.Episodes(pad(rewards), np.array([len(r) for r in rewards]), np.zeros_like(logp), **fields)
    return episodes, ope.Scores(logp[None], *(None if x is None else pad(x)[None] for x in (q, v)))
