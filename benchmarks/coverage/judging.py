"""From the results of a task's runs to how often each setting errs."""

import numpy as np

from benchmarks.coverage.runs import make_task, run_task

MOST_MISSED, MOST_WRONG = 0.1, 0.08


def saved_run(family, number, logs, folder):
    path = folder / f"{family.__name__}-{number}.npz"
    if not path.exists():
        np.savez(path, **run_task(family, number, logs))
    return dict(np.load(path))


def judge(task, run):
    """[modes, K] each, as shares of the logs."""
    usable, better = run["verdict"] <= 1, task.truth > task.logged + 1e-9
    missed = usable & ~((run["lower"] <= task.truth + 1e-9) & (task.truth - 1e-9 <= run["upper"]))
    gain = task.truth - task.logged
    best = np.where(np.isnan(run["gain_lower"]), -np.inf, task.truth)  # of those judged
    found = {
        "usable": usable,
        "missed": missed & (run["excused"] == 0),
        "gain_missed": (run["gain_lower"] > gain + 1e-9) | (run["gain_upper"] < gain - 1e-9),
        "wrong": (run["shown"] > 0) & ~better,
        "found": (run["shown"] > 0) & better,
        "dropped": (best == best.max(-1, keepdims=True)) & np.isfinite(best) & (run.get("contender", 1) == 0),
        "unbounded": run["bounded"] == 0,
    }
    return {name: x.mean(1) for name, x in found.items()}


def compare(task, run, earlier):
    """[K] each: true gains found now and earlier where the earlier rule is sound, and the ratio of widths."""
    now, then = judge(task, run), judge(task, earlier)
    sound = (then["missed"][0] <= MOST_MISSED) & (then["wrong"][0].max() <= MOST_WRONG) & (not task.false)
    both = (run["verdict"][-1] <= 1) & (earlier["verdict"][0] <= 1)
    with np.errstate(all="ignore"):
        ratios = (run["upper"] - run["lower"])[-1] / (earlier["upper"] - earlier["lower"])[0]
    widths = [
        np.median(x[kept]) if task.normal and ok and kept.mean() >= 0.1 else np.nan
        for x, kept, ok in zip(ratios.T, both.T, sound, strict=True)
    ]
    return {
        "found_now": now["found"][-1] * sound,
        "found_then": then["found"][0] * sound,
        "missed_then": then["missed"][0],
        "wrong_then": then["wrong"][0],
        "width": np.array(widths),
    }


def summarise(family, number, logs, folder, against):
    """[K] each. A setting counts by the worse of its modes."""
    task, run = make_task(family, number), saved_run(family, number, logs, folder)
    found = {name: x[-1] if name == "usable" else x.max(0) for name, x in judge(task, run).items()}
    if against:
        found |= compare(task, run, dict(np.load(against / f"{family.__name__}-{number}.npz")))
    return found
