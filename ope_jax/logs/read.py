"""Reading a whole log into memory."""

from typing import Any

from ope_jax.logs.assemble.packing import Packer
from ope_jax.logs.formats.files import blame
from ope_jax.logs.formats.sources import name_of
from ope_jax.logs.log import Log
from ope_jax.logs.options import make_options
from ope_jax.logs.scan import Scanner
from ope_jax.logs.schema.profile import Profile
from ope_jax.logs.schema.rows import concatenate
from ope_jax.logs.schema.schema import Schema


def read(source: Any, **options: Any) -> Log:
    """Read a log, and any candidates in its columns.

    Args:
        source: a file, a folder, a data frame, a mapping of arrays, or a list of these.
        **options: `columns`, `actions`, `action_range`, `baselines`, `join`, `on` and `late`;
            see `Options`. For example `columns={"reward": "click"}, baselines=["uniform"]`.

    Raises:
        InputError: naming the file, column and row of whatever cannot be right.
    """
    return read_with_schema(source, options)[0]


def read_with_schema(source: Any, options: dict[str, Any]) -> tuple[Log, Schema]:
    scanner, profile = Scanner(source, make_options(options)), Profile()
    pieces = list(scanner.pieces(profile))
    packer = Packer(scanner.schema(profile), source)
    with blame(name_of(source)):
        return packer.close(packer.pack(concatenate(pieces))), packer.schema
