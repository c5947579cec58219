"""Running the tasks. It uses public names only, so that an earlier version can be run on the same logs."""

import inspect
import zlib

import numpy as np

import ope_jax as ope
from ope_jax import Verdict

NETWORK_LOGS = 50
FIELDS = (
    "verdict",
    "value",
    "lower",
    "upper",
    "gain_lower",
    "gain_upper",
    "shown",
    "excused",
    "bounded",
    "contender",
)


def make_task(family, number):
    return family(np.random.default_rng([zlib.crc32(family.__name__.encode()), number]), number)


def logs_of(task, number, count):
    return (task.draw(np.random.default_rng([number, log, 7])) for log in range(count))


def run_task(family, number, logs):
    """By field, [modes, logs, K]. The modes are the default and, if the task has any, its true assumptions."""
    task = make_task(family, number)
    can_assume = "assume" in inspect.signature(ope.evaluate).parameters
    modes = [{}, *[{"assume": task.true}] * bool(task.true and can_assume)]
    found = [
        [_outcomes(task, ope.evaluate(*log, **{"gamma": 1, **task.options, **mode})) for mode in modes]
        for log in logs_of(task, number, min(logs, NETWORK_LOGS) if task.network else logs)
    ]
    return dict(zip(FIELDS, np.array(found, float).transpose(3, 1, 0, 2), strict=True))


def _within(truth, lower, upper, **_):
    return None if lower is None or upper is None else lower <= truth <= upper


def _outcomes(task, report):
    summary = report.to_dict()
    return [
        [
            Verdict[c["verdict"].upper()],
            *(c[key] for key in ("value", "lower", "upper")),
            *(c["gain"][key] for key in ("lower", "upper")),
            c["name"] in summary["selection"]["better_than_logged"],
            bool(set(task.false) & set(c.get("rests_on", ()))),
            _within(truth, **c["guaranteed"]) if "guaranteed" in c else None,
            c["name"] in summary["selection"]["contenders"],
        ]
        for c, truth in zip(summary["candidates"], task.truth, strict=True)
    ]
