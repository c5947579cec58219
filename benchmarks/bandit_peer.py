"""obp's side of `benchmarks.bandit`, run in the peers' own environment on a folder of jobs."""

import sys
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
from obp import ope
from sklearn.ensemble import RandomForestClassifier

THRESHOLDS = [10.0, 50.0, 100.0, 500.0, 1000.0, 5000.0, 10000.0, np.inf]  # as in obp's examples
ESTIMATORS = {
    "ipw": ope.InverseProbabilityWeighting(),
    "snipw": ope.SelfNormalizedInverseProbabilityWeighting(),
    "dm": ope.DirectMethod(),
    "dr": ope.DoublyRobust(),
    "sndr": ope.SelfNormalizedDoublyRobust(),
    "switch-dr": ope.SwitchDoublyRobustTuning(lambdas=list(THRESHOLDS)),
    "dr-os": ope.DoublyRobustWithShrinkageTuning(lambdas=list(THRESHOLDS)),
}

if __name__ == "__main__":
    folder, found = Path(sys.argv[1]), defaultdict(list)
    for path in sorted(folder.iterdir()):
        job = dict(np.load(path))
        policies, log = job["policies"][..., None], {name: job[name] for name in ("action", "reward")}
        start = time.perf_counter()
        model = ope.RegressionModel(RandomForestClassifier(random_state=0), n_actions=policies.shape[2])
        means = model.fit_predict(context=job["context"], **log, n_folds=3, random_state=0)
        log |= {"pscore": job["pscore"], "estimated_rewards_by_reg_model": means}
        for policy in policies:
            ESTIMATORS["dr"].estimate_interval(**log, action_dist=policy, n_bootstrap_samples=100)
        found["seconds"].append(time.perf_counter() - start)
        for name, estimator in ESTIMATORS.items():
            vars(estimator).pop("best_hyperparam", None)  # which it would keep from the last log
            found[name].append(
                [estimator.estimate_policy_value(**log, action_dist=each) for each in policies]
            )
    np.savez(folder / "found.npz", **found)
