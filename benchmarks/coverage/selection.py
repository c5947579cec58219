"""How often one of many equal candidates is called better, and how lucky the highest estimate is."""

import numpy as np

import ope_jax as ope


def equal_candidates(seed, count=500, candidates=50, gain=0.0):
    """Two actions, of which the second pays 1 more. Each candidate leans to a random side in each context."""
    rng = np.random.default_rng(seed)
    action = rng.random((count, 1)) < 0.5
    rewards = action + 3 * rng.normal(size=(count, 1))
    chance = 0.5 + 0.2 * rng.choice([-1, 1], (candidates, count, 1))
    if gain:
        chance[0] = 0.5 + gain
    episodes = ope.Episodes(rewards, np.ones(count, int), np.full((count, 1), np.log(0.5)))
    found = ope.evaluate(
        episodes, ope.Scores(np.log(np.where(action, chance, 1 - chance))), gamma=1, estimators=["wpdis"]
    ).to_dict()
    selection, first, logged = found["selection"], found["candidates"][0], found["logged"]
    highest = max(each["value"] for each in found["candidates"])
    better = selection["better_than_logged"]
    return (
        bool(better),
        first["name"] in better,
        first["lower"] > logged["upper"],
        highest - 0.5,
        (selection["best"] or {"value": np.nan})["value"] - 0.5,
    )


def show_selection(logs):
    wrong, _, _, naive, corrected = np.nanmean([equal_candidates(seed) for seed in range(logs)], 0)
    _, paired, unpaired, _, _ = np.mean(
        [equal_candidates(seed, 3000, gain=0.02) for seed in range(logs // 10)], 0
    )
    print(f"\n50 candidates as good as the logging policy: one is called better in {wrong:.1%} of logs.")
    print(f"The highest estimate is {naive:+.3f} off on average, and {corrected:+.3f} once corrected.")
    print(
        f"A gain of 0.02 among them is found in {paired:.0%} of logs; by separate intervals, {unpaired:.0%}."
    )


if __name__ == "__main__":
    show_selection(1000)
