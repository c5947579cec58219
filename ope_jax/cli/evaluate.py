"""`ope-jax evaluate`."""

import argparse
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from ope_jax.cli.output import check_targets, deliver
from ope_jax.cli.settings import DECIDING, EVALUATING, READING, gather, pick
from ope_jax.core.errors import InputError

NOT_PASSED = 3
KEPT_PROGRAMS = 256


def run(arguments: argparse.Namespace) -> int:
    settings = gather(arguments)
    options = _evaluation_options(settings)
    check_targets(settings)

    # Imported only now, so that a mistake in the settings is answered at once.
    from ope_jax.core import budgets
    from ope_jax.core.checks import check_gamma
    from ope_jax.evaluation.evaluate import evaluate
    from ope_jax.logs.formats.sources import name_of
    from ope_jax.logs.log import Log
    from ope_jax.logs.stream import read_or_stream

    check_gamma(options.get("gamma", 1))
    _keep_compiled_code()
    candidates = None
    if "policy" in settings or "checkpoints" in settings:
        from ope_jax.cli.checkpoints import find_checkpoints, load_policies

        checkpoints = find_checkpoints(settings.get("checkpoints", ()))
        check_targets(settings | {"checkpoints": checkpoints})
        candidates, names = load_policies(settings.get("policy", ()), checkpoints)
        check_targets(settings)
        options.setdefault("names", names)
    log = read_or_stream(settings["log"], **pick(settings, READING))
    if candidates is None and not log.names:
        raise InputError(
            f"{name_of(settings['log'])}: The log has no candidates. Give each a column choice_NAME or prob_NAME, "
            "or use --join FILE, --policy FILE.py:NAME, --baseline uniform or --baseline logging."
        )
    count = len(options.get("names", log.names))
    if isinstance(log, Log) and count * len(log.steps.rewards) < budgets.COMPILE_COMMAND_CELLS:
        options["compile"] = False
    report = evaluate(log, candidates, **options)
    deliver(report, settings, report.__str__, report.to_json)
    return NOT_PASSED if "require" in options and not report.passed else 0


def _keep_compiled_code() -> None:
    """For the next run, unless the user has told JAX where to."""
    import jax

    if (
        jax.config.values["jax_compilation_cache_dir"] is None
        and jax.config.values["jax_enable_compilation_cache"]
    ):
        with suppress(OSError, RuntimeError):  # no home, or none to write in
            folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ope-jax")
            folder.mkdir(0o700, parents=True, exist_ok=True)
            for stale in sorted(folder.iterdir(), key=os.path.getmtime)[:-KEPT_PROGRAMS]:
                stale.unlink()
            jax.config.update("jax_compilation_cache_dir", str(folder))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


def _evaluation_options(settings: dict[str, Any]) -> dict[str, Any]:
    options = pick(settings, EVALUATING + DECIDING)
    for name in options.keys() & {"q", "behavior"}:
        if options[name] not in ("auto", "none"):
            raise InputError(f"{name} is {options[name]!r}; expected auto or none.")
        options[name] = None if options[name] == "none" else "auto"
    for name in options.keys() & {"estimators", "reward_bounds", "return_bounds"}:
        options[name] = tuple(options[name])
    return options
