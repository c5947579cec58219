"""Reading a whole log into memory."""

from typing import Any, Unpack

from ope_jax.logs.assemble.packing import Packer
from ope_jax.logs.formats.files import blame
from ope_jax.logs.formats.sources import Source, name_of
from ope_jax.logs.log import Log
from ope_jax.logs.options import Options, ReadOptions, make_options
from ope_jax.logs.scan import Scanner
from ope_jax.logs.schema.profile import Profile
from ope_jax.logs.schema.rows import concatenate
from ope_jax.logs.schema.schema import Schema


def read(source: Source, **options: Unpack[ReadOptions]) -> Log:
    """Read a log, and any candidates in its columns.

    Args:
        source: a file, a folder, a pattern such as "logs/*.csv", a data frame, a mapping of arrays, or a list of these.
        **options: such as `columns`, `actions` and `baselines`; see `ReadOptions`.

    Raises:
        InputError: naming the file, column and row of whatever cannot be right.

    >>> ope.read({"click": [0, 1], "behavior_prob": [0.5, 0.5], "prob_new": [0.2, 0.8]}, columns={"reward": "click"})
    Log(2 episodes, 2 steps, candidates=['new'])
    """
    return read_with_schema(source, make_options(options))[0]


def read_with_schema(source: Any, options: Options) -> tuple[Log, Schema]:
    scanner, profile = Scanner(source, options), Profile()
    pieces = list(scanner.pieces(profile))
    packer = Packer(scanner.schema(profile), source)
    with blame(name_of(source)):
        return packer.close(packer.pack(concatenate(pieces))), packer.schema
