"""Reading a whole log into memory."""

from typing import Any

from ope_jax.core.log import Log
from ope_jax.logs.files import blame
from ope_jax.logs.options import make_options
from ope_jax.logs.packing import Packer
from ope_jax.logs.plan import Plan
from ope_jax.logs.rows import concatenate
from ope_jax.logs.scan import Scanner
from ope_jax.logs.sources import name_of
from ope_jax.logs.survey import Survey


def read(source: Any, **options: Any) -> Log:
    """Read a log, and any candidates in its columns.

    Args:
        source: a file, a folder, a data frame, a mapping of arrays, or a list of these.
        **options: `columns`, `actions`, `action_range`, `baselines`, `join`, `on` and `late`;
            see `Options`. For example `columns={"reward": "click"}, baselines=["uniform"]`.

    Raises:
        InputError: naming the file, column and row of whatever cannot be right.
    """
    return read_with_plan(source, options)[0]


def read_with_plan(source: Any, options: dict[str, Any]) -> tuple[Log, Plan]:
    scanner, survey = Scanner(source, make_options(options)), Survey()
    pieces = list(scanner.pieces(survey))
    packer = Packer(scanner.plan(survey), source)
    with blame(name_of(source)):
        return packer.close(packer.pack(concatenate(pieces))), packer.plan
