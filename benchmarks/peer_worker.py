"""Times SCOPE-RL's seven estimators on one saved candidate. `peer.py` runs this in SCOPE-RL's environment."""

import json
import sys
import time

import numpy as np
from accuracy_peer import CLASSES
from scope_rl.ope import discrete

with np.load(sys.argv[1]) as saved:
    inputs = {name: array if array.ndim else array.item() for name, array in saved.items()}
estimators = {name: getattr(discrete, kind)() for name, kind in CLASSES.items()}


def timed(method, **more):
    start = time.perf_counter()
    found = {name: getattr(estimator, method)(**inputs, **more) for name, estimator in estimators.items()}
    return time.perf_counter() - start, found


seconds, values = min((timed("estimate_policy_value") for _ in range(3)), key=lambda run: run[0])
resampling = min(timed("estimate_interval", n_bootstrap_samples=1000, random_state=0)[0] for _ in range(2))
print(json.dumps({"seconds": seconds, "bootstrap": resampling, "values": values}))
