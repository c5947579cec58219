"""The direct method's error with default settings: python -m benchmarks.fqe_accuracy [--seeds 3] [WORLD ...]

Errors are shares of the spread (best less worst) of the 16 candidates' true values. Defaults were tuned on
seeds 0 to 2; these start at 100. CartPole needs gymnax, and OPE_JAX_DATA adds ICU-Sepsis.
"""

import argparse
import os
from functools import partial
from pathlib import Path

import numpy as np

import ope_jax as ope
from benchmarks import fqe_worlds as worlds
from benchmarks.timing import header, row

WORLDS = {
    "tabular": worlds.tabular,
    "cartpole": worlds.cartpole,
    "cartpole-greedy": partial(worlds.cartpole, greedy=True),
    "continuous": worlds.continuous,
    "continuous-deterministic": partial(worlds.continuous, std=0),
    "scales": worlds.scales,
}
if os.environ.get("OPE_JAX_DATA"):
    WORLDS["sepsis"] = partial(
        worlds.sepsis, path=Path(os.environ["OPE_JAX_DATA"]) / "icu_sepsis/dynamics.npz"
    )


def rank_correlation(one, other):
    """Spearman's, with ties sharing a rank."""
    ranks = [np.sign(x[:, None] - x).sum(1) for x in (one, other)]
    return np.corrcoef(ranks)[0, 1]


def measure(problem):
    model = ope.fit_q(problem.episodes, problem.candidates, gamma=problem.gamma)
    errors = np.abs(model.values - problem.truth) / np.ptp(problem.truth)
    ranked = rank_correlation(model.values, problem.truth)
    return problem.episodes.lengths.sum(), errors.mean(), errors.max(), ranked, len(model.findings)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("worlds", nargs="*", default=list(WORLDS), help=", ".join(WORLDS))
    parser.add_argument("--seeds", type=int, default=1)
    args = parser.parse_args()
    header(
        "World", "Steps", "Mean error", "Worst log", "Worst candidate", "Least rank correlation", "Flagged"
    )
    for name in args.worlds:
        steps, mean, worst, ranked, flagged = np.array(
            [measure(WORLDS[name](100 + seed)) for seed in range(args.seeds)]
        ).T
        shares = (f"{x:.1%}" for x in (mean.mean(), mean.max(), worst.max()))
        row(name, f"{steps.mean():,.0f}", *shares, f"{ranked.min():.3f}", int(flagged.sum()))


if __name__ == "__main__":
    main()
