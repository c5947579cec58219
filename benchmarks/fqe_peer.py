"""d3rlpy's FQE with its default settings, for `fqe_speed` and `control.peer`.

It runs in a Python that has d3rlpy, and no JAX. Arguments: an .npz file of the log and the candidates, the number of
updates, and how often to report. Writes [candidate, report, (seconds, value)] beside it.
"""

import sys
import time
from types import SimpleNamespace

import d3rlpy
import numpy as np
import torch


def curve(dataset, layers, bound, starts, gamma, updates, every):
    """The candidate is a tanh network. It takes its largest output, or with a `bound` its outputs within that."""

    def act(x):
        for i, (weights, bias) in enumerate(layers):
            x = (x.tanh() if i else x) @ weights + bias
        return x.clip(-bound, bound) if bound else x.argmax(1)

    policy = SimpleNamespace(impl=SimpleNamespace(predict_best_action=act))
    kind = d3rlpy.ope.FQE if bound else d3rlpy.ope.DiscreteFQE
    fqe = kind(policy, d3rlpy.ope.FQEConfig(gamma=gamma), device="cpu:0")
    epochs = fqe.fitter(
        dataset, updates, every, logger_adapter=d3rlpy.logging.NoopAdapterFactory(), show_progress=False
    )
    spent, began = 0.0, time.perf_counter()
    for _ in epochs:
        spent += time.perf_counter() - began
        yield spent, float(fqe.predict_value(starts, act(torch.from_numpy(starts)).numpy()).mean())
        began = time.perf_counter()


def main(path, updates, every):
    log = np.load(path)
    d3rlpy.seed(0)
    ends, bound, depth = log["ends"], float(log["bound"]), sum(name.startswith("W") for name in log)
    dataset = d3rlpy.dataset.MDPDataset(
        log["observations"],
        log["actions"],
        log["rewards"],
        ends,
        action_space=d3rlpy.ActionSpace.CONTINUOUS if bound else d3rlpy.ActionSpace.DISCRETE,
        action_size=log[f"W{depth - 1}"].shape[-1],
    )
    starts, curves = log["observations"][np.roll(ends, 1)], []
    for k in range(len(log["W0"])):
        layers = [[torch.from_numpy(log[f"{name}{i}"][k]).float() for name in "Wb"] for i in range(depth)]
        curves.append(list(curve(dataset, layers, bound, starts, float(log["gamma"]), updates, every)))
    np.save(path + ".npy", curves)


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
