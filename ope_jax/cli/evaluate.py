"""`ope-jax evaluate`."""

import argparse
from typing import Any

from ope_jax.cli.output import check_targets, deliver
from ope_jax.cli.settings import EVALUATING, READING, gather, pick
from ope_jax.core.errors import InputError


def run(arguments: argparse.Namespace) -> None:
    settings = gather(arguments)
    options = _evaluation_options(settings)
    check_targets(settings)

    # Imported only now, so that a mistake in the settings is answered at once.
    from ope_jax.core import budgets
    from ope_jax.core.checks import check_gamma
    from ope_jax.evaluation.evaluate import evaluate
    from ope_jax.logs.log import Log
    from ope_jax.logs.stream import read_or_stream

    check_gamma(options["gamma"])
    candidates = None
    if "policy" in settings or "checkpoints" in settings:
        from ope_jax.cli.checkpoints import find_checkpoints, load_policies

        if settings.get("baselines"):
            raise InputError(
                "A run takes either policy functions or baselines. Evaluate them one after the other."
            )
        checkpoints = find_checkpoints(settings.get("checkpoints", ()))
        check_targets(settings | {"checkpoints": checkpoints})
        candidates, names = load_policies(settings.get("policy", ()), checkpoints)
        check_targets(settings)
        options.setdefault("names", names)
    log = read_or_stream(settings["log"], **pick(settings, READING))
    if candidates is None and not log.names:
        raise InputError(
            f"{settings['log']}: The log has no candidates. Give each a column prob_NAME, or use "
            "--join FILE, --policy FILE.py:NAME, --baseline uniform or --baseline logging."
        )
    count = len(options.get("names", log.names))
    if isinstance(log, Log) and count * len(log.steps.rewards) < budgets.COMPILE_COMMAND_CELLS:
        options["compile"] = False
    report = evaluate(log, candidates, **options)
    deliver(report, settings, report.__str__, report.to_json)


def _evaluation_options(settings: dict[str, Any]) -> dict[str, Any]:
    options = pick(settings, EVALUATING)
    if "gamma" not in options:
        raise InputError("The discount is required: give --gamma, such as --gamma 0.99, or 1 for none.")
    for name in options.keys() & {"q", "behavior"}:
        if options[name] not in ("auto", "none"):
            raise InputError(f"{name} is {options[name]!r}; expected auto or none.")
        options[name] = None if options[name] == "none" else "auto"
    for name in options.keys() & {"estimators", "reward_bounds", "return_bounds"}:
        options[name] = tuple(options[name])
    return options
