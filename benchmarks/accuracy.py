"""Every estimator's error against exact values, on settings that no rule was tuned on.

    python -m benchmarks.accuracy [--runs 20] [--worlds 1] [--network-runs 2]

OPE_JAX_DATA adds ICU-Sepsis. OPE_JAX_PEER_PYTHON, a Python that has SCOPE-RL, adds its estimators on the
same logs and the same Q.
"""

import argparse
import json
import os
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from benchmarks import accuracy_peer
from benchmarks.accuracy_settings import continuous_settings, drawn_settings, named_settings
from benchmarks.timing import header, row
from ope_jax.core.findings import Verdict
from ope_jax.estimators.registry import ESTIMATORS
from ope_jax.pure.estimate import estimate_plan, plan_for

FIRST_SEED = 200
PEER = "SCOPE-RL "


@contextmanager
def scope_rl():
    """A function from a log and one candidate's scores to SCOPE-RL's estimates."""
    if "OPE_JAX_PEER_PYTHON" not in os.environ:
        yield lambda *_: {}
        return
    command, pipe = [os.environ["OPE_JAX_PEER_PYTHON"], accuracy_peer.__file__], subprocess.PIPE
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as peer,
    ):

        def ask(episodes, scores, gamma):
            path, ratio = Path(folder) / "log.npz", np.exp(scores.logp[0] - episodes.behavior_logp)
            np.savez(path, ratio=ratio, reward=episodes.rewards, q=scores.q[0], v=scores.v[0], gamma=gamma)
            print(path, file=peer.stdin, flush=True)
            return {PEER + name: value for name, value in json.loads(peer.stdout.readline()).items()}

        yield ask


def measure(setting, runs, peer):
    """RMSE by estimator, median ESS, and the number of runs: all, `auto` reliable, and covered too."""
    truth, errors, sizes, counts = setting.truth()[0], {}, [], np.zeros(3)
    for seed in range(runs):
        episodes, scores, findings = setting.draw(seed)
        plan = plan_for(episodes, scores, setting.gamma, ESTIMATORS)
        found = estimate_plan(episodes, scores, setting.gamma, plan, 0.95, 1)
        values = {name: value[0] for name, value in found.value.items()} | peer(
            episodes, scores, setting.gamma
        )
        for name, value in values.items():
            errors.setdefault(name, []).append(value - truth)
        spared = ("dm", "marginal") if found.value["auto"][0] == found.value["wdr"][0] else ("dm",)
        limits = [finding.verdict for finding in findings if finding.about not in spared]
        reliable = max([found.verdict["auto"][0], *limits]) == Verdict.RELIABLE
        counts += 1, reliable, reliable and found.lower["auto"][0] <= truth <= found.upper["auto"][0]
        sizes.append(found.ess[0])
    return (
        {name: np.sqrt(np.mean(np.square(each))) for name, each in errors.items()},
        np.median(sizes),
        counts,
    )


def summarise(groups):
    def ratios(results, name, base="wdr"):
        return np.array([rmse[name] / rmse[base] for rmse, _ in results])

    def mean(values):
        return f"{np.exp(np.log(values).mean()):.2f}"

    names = next(iter(groups.values()))[0][0]
    header("RMSE over wdr's, geometric mean", *groups)
    for name in names:
        row(name, *(mean(ratios(results, name)) for results in groups.values()))
    header("auto", *groups)
    row("settings", *map(len, groups.values()))
    row("worst RMSE over wdr's", *(f"{ratios(results, 'auto').max():.2f}" for results in groups.values()))
    if PEER + "wdr" in names:
        row(
            "RMSE over SCOPE-RL's SNDR",
            *(mean(ratios(each, "auto", PEER + "wdr")) for each in groups.values()),
        )
    totals = [sum(counts for _, counts in results) for results in groups.values()]
    row("runs called reliable", *(f"{reliable:,.0f} of {runs:,.0f}" for runs, reliable, _ in totals))
    row(
        "of those, covered",
        *(f"{covered / reliable:.1%}" if reliable else "" for _, reliable, covered in totals),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=int, default=20, help="logs for each tabular setting")
    parser.add_argument("--worlds", type=int, default=1, help="draws of the 31 random settings")
    parser.add_argument("--network-runs", type=int, default=2, help="logs for each continuous-state setting")
    options = parser.parse_args()
    drawn = (setting for seed in range(options.worlds) for setting in drawn_settings(FIRST_SEED + seed))
    work = [(setting, options.runs) for setting in (*named_settings(), *drawn)]
    work += [(setting, options.network_runs) for setting in continuous_settings(FIRST_SEED)]
    groups, shown = {}, ("wpdis", "dm", "magic", "mdr", "auto")
    header(
        "group",
        "setting",
        "episodes",
        "ESS",
        "wdr RMSE",
        *(f"{name} / wdr" for name in shown),
        "reliable",
        "covered",
    )
    with scope_rl() as peer:
        for setting, runs in work:
            if not runs:
                continue
            rmse, size, counts = measure(setting, runs, peer)
            groups.setdefault(setting.group, []).append((rmse, counts))
            relative = (f"{rmse[name] / rmse['wdr']:.2f}" for name in shown)
            row(
                setting.group,
                setting.name,
                setting.count,
                round(size),
                rmse["wdr"],
                *relative,
                *map(int, counts[1:]),
            )
    summarise(groups)


if __name__ == "__main__":
    main()
