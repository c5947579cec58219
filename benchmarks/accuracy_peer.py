"""SCOPE-RL's estimators on saved logs. `accuracy.py` runs this file in SCOPE-RL's own environment."""

import json
import sys

import numpy as np

CLASSES = {
    "is": "TrajectoryWiseImportanceSampling",
    "wis": "SelfNormalizedTIS",
    "pdis": "PerDecisionImportanceSampling",
    "wpdis": "SelfNormalizedPDIS",
    "dm": "DirectMethod",
    "dr": "DoublyRobust",
    "wdr": "SelfNormalizedDR",
}


def two_actions(ratio, reward, q, v, gamma):
    """Any log as one with two actions, the logged one and the rest, which keeps each ratio, Q and V."""
    behavior = 0.9 / np.maximum(ratio, 1).ravel()
    chosen, q, v = behavior * ratio.ravel(), q.ravel(), v.ravel()
    return {
        "step_per_trajectory": ratio.shape[1],
        "action": np.zeros(ratio.size, int),
        "reward": reward.ravel(),
        "pscore": behavior,
        "evaluation_policy_action_dist": np.stack([chosen, 1 - chosen], 1),
        "state_action_value_prediction": np.stack([q, (v - chosen * q) / (1 - chosen)], 1),
        "gamma": float(gamma),
    }


def main():
    answers, sys.stdout = sys.stdout, sys.stderr  # the imports may print
    from scope_rl.ope import discrete

    for path in sys.stdin:
        with np.load(path.strip()) as saved:
            inputs = two_actions(**saved)
        found = {
            name: getattr(discrete, kind)().estimate_policy_value(**inputs) for name, kind in CLASSES.items()
        }
        print(json.dumps(found), file=answers, flush=True)


if __name__ == "__main__":
    main()
