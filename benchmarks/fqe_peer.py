"""d3rlpy's FQE with its default settings, for `fqe_speed`. Runs in a Python that has d3rlpy, and no JAX.

Arguments: an .npz file of the log and the candidates, the number of updates, and how often to report.
Writes [candidate, report, (seconds, value)] beside it.
"""

import sys
import time
from types import SimpleNamespace

import d3rlpy
import numpy as np
import torch


def curve(dataset, weights, starts, gamma, updates, every):
    """The candidate takes the action with the largest of observation @ weights."""
    table = torch.from_numpy(weights)
    policy = SimpleNamespace(impl=SimpleNamespace(predict_best_action=lambda x: (x @ table).argmax(1)))
    fqe = d3rlpy.ope.DiscreteFQE(policy, d3rlpy.ope.FQEConfig(gamma=gamma), device="cpu:0")
    epochs = fqe.fitter(
        dataset, updates, every, logger_adapter=d3rlpy.logging.NoopAdapterFactory(), show_progress=False
    )
    spent, began = 0.0, time.perf_counter()
    for _ in epochs:
        spent += time.perf_counter() - began
        yield spent, float(fqe.predict_value(starts, (starts @ weights).argmax(1)).mean())
        began = time.perf_counter()


def main(path, updates, every):
    log = np.load(path)
    d3rlpy.seed(0)
    ends = log["ends"]
    dataset = d3rlpy.dataset.MDPDataset(
        log["observations"], log["actions"], log["rewards"], ends, action_size=log["weights"].shape[-1]
    )
    starts = log["observations"][np.roll(ends, 1)]
    curves = [list(curve(dataset, w, starts, float(log["gamma"]), updates, every)) for w in log["weights"]]
    np.save(path + ".npy", curves)


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
