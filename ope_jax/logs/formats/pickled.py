"""RLlib's compressed columns, base64 of LZ4 of a pickle, read without calling anything that they name."""

import base64
import io
import pickle
import pickletools
import re
from typing import Any

import numpy as np

from ope_jax.core.errors import InputError, optional
from ope_jax.logs.formats.files import FREE_BYTES, MAX_EXPANSION


class _Stub:
    """Stands in for one of NumPy's constructors, and only records what it is given."""

    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _StubsOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] != "numpy" or name not in (
            "_reconstruct",
            "_frombuffer",
            "ndarray",
            "dtype",
        ):
            raise InputError(f"it holds a pickled {module}.{name}, and only arrays of numbers are read")
        return type(name, (_Stub,), {})


def unpack(cell: str) -> np.ndarray:
    limit = min(4 * FREE_BYTES, MAX_EXPANSION * len(cell))
    decompressor = optional("lz4.frame", "formats").LZ4FrameDecompressor()
    try:
        data = decompressor.decompress(base64.b64decode(cell, validate=True), max_length=limit)
        if not decompressor.eof:
            raise InputError(f"it is cut short, or unpacks to more than {limit:,} bytes")
        for opcode, argument, _ in pickletools.genops(data):
            # The first would reserve memory by the number given; the others look up names elsewhere.
            if (opcode.name.endswith("PUT") and (argument or 0) > len(data)) or opcode.name.startswith("EXT"):
                raise InputError("it is not a pickled array")
        return _array(_StubsOnly(io.BytesIO(data)).load())
    except InputError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, RuntimeError, EOFError, pickle.PickleError):
        raise InputError("it is not an array of numbers, packed as RLlib does") from None


def _array(stub: Any) -> np.ndarray:
    if type(stub).__name__ == "_frombuffer":
        data, kind, shape, order = stub.arguments[:4]
    else:
        _, shape, kind, by_column, data = stub.state
        order = "F" if by_column else "C"
    code, byte_order = kind.arguments[0], kind.state[1]
    if not re.fullmatch(r"[<>|=][biuf][1248]", byte_order + code) or order not in ("C", "F"):
        raise ValueError(code)
    return np.frombuffer(data, byte_order + code).reshape(shape, order=order)
