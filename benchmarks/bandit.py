"""Classification as a bandit, on scikit-learn's bundled data: `evaluate` on a frame, beside obp with a forest.

A logistic model, trained on three tenths of the rows, logs the rest. The 16 candidates are four classifiers, each
mixed with the uniform policy in four proportions. Both sides fit a model and give values with intervals; obp is timed
for its doubly robust estimate alone, and judged by whichever of its seven estimators is best in each setting.
"""

import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn import datasets
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier

import ope_jax as ope
from benchmarks.timing import header, once, row

DATA = "iris", "wine", "breast_cancer", "digits"
GREED, MIXES, RUNS = (0.3, 0.8), (0.4, 0.6, 0.8, 1.0), 20


def make_job(name, greed, seed):
    rng, (x, y) = np.random.default_rng(seed), getattr(datasets, f"load_{name}")(return_X_y=True)
    z, order, count = StandardScaler().fit_transform(x), rng.permutation(len(y)), y.max() + 1
    training, logged = np.split(order, [len(y) * 3 // 10])
    models = (
        LogisticRegression(),
        DecisionTreeClassifier(max_depth=3, random_state=0),
        KNeighborsClassifier(),
        GaussianNB(),
    )
    picks = [np.eye(count)[model.fit(z[training], y[training]).predict(z[logged])] for model in models]
    behavior = greed * picks[0] + (1 - greed) / count
    policies = np.array([mix * pick + (1 - mix) / count for pick in picks for mix in MIXES])
    actions, rows = (rng.random((len(logged), 1)) > behavior.cumsum(1)[:, :-1]).sum(1), np.arange(len(logged))
    return {
        "context": x[logged],
        "action": actions,
        "reward": 1 * (actions == y[logged]),
        "pscore": behavior[rows, actions],
        "policies": policies,
        "truth": policies[:, rows, y[logged]].mean(1),
    }


def ours(job):
    columns = {"action": job["action"], "reward": job["reward"], "behavior_prob": job["pscore"]}
    columns |= {f"obs_{i}": x for i, x in enumerate(job["context"].T)}
    columns |= {
        f"probs_c{k}[{a}]": p for k, policy in enumerate(job["policies"]) for a, p in enumerate(policy.T)
    }
    frame = pd.DataFrame(columns)
    seconds, found = once(lambda: ope.evaluate(frame).to_frame()["value"].to_numpy())
    return seconds, found


def theirs(jobs):
    with tempfile.TemporaryDirectory() as folder:
        for i, job in enumerate(jobs):
            np.savez(Path(folder, f"{i:03}.npz"), **job)
        worker = Path(__file__).with_name("bandit_peer.py")
        subprocess.run([os.environ["OPE_JAX_PEER_PYTHON"], worker, folder], check=True)
        return dict(np.load(Path(folder, "found.npz")))


def rmse(values, jobs):
    return float(np.sqrt(np.mean((np.array(values) - [job["truth"] for job in jobs]) ** 2)))


if __name__ == "__main__":
    header("data", "rows", "logger's greed", "RMSE", "obp's best", "by", "obp's dr", "ms", "obp, ms", "ratio")
    for name in DATA:
        for greed in GREED:
            jobs = [make_job(name, greed, seed) for seed in range(RUNS)]
            found, (times, values) = theirs(jobs), zip(*map(ours, jobs), strict=True)
            own, peer = 1e3 * np.median(times), 1e3 * np.median(found.pop("seconds"))
            errors = {estimator: rmse(each, jobs) for estimator, each in found.items()}
            best = min(errors, key=errors.get)
            size = len(jobs[0]["action"])
            row(
                name,
                size,
                greed,
                rmse(values, jobs),
                errors[best],
                best,
                errors["dr"],
                own,
                peer,
                f"{peer / own:.1f}x",
            )
