"""Arrays in NPZ and HDF5 files: D4RL's flat layout, and d3rlpy's dataset dumps."""

import math
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ope_jax.core.errors import InputError, optional
from ope_jax.logs.formats.files import require_size
from ope_jax.logs.formats.table import MAX_DEPTH, Table, array_table


def open_npz(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        require_size(sum(member.file_size for member in archive.infolist()), path.stat().st_size)
    return np.load(path, allow_pickle=False)


@contextmanager
def npz_table(path: Path, name: str) -> Iterator[Table]:
    with open_npz(path) as arrays:
        yield array_table(name, {member.replace("/", "."): member for member in arrays}, arrays.__getitem__)


def datasets(group: Any) -> dict[str, Any]:
    """The arrays stored below an HDF5 group, under dotted names. Links to other files are not followed."""
    found = {}

    def visit(path: str, item: Any) -> None:
        if path.count("/") > MAX_DEPTH:
            raise InputError(f"Its groups are nested more than {MAX_DEPTH} deep.")
        if hasattr(item, "dtype") and hasattr(item, "external"):
            if item.external or item.is_virtual:
                raise InputError(f"{path} is stored in another file; save it in this one.")
            found[path.replace("/", ".")] = item

    group.visititems(visit)
    return found


class Loader:
    """Reads HDF5 arrays until their sizes, which a file is free to overstate, pass the limit."""

    def __init__(self, path: Path) -> None:
        self.stored, self.loaded = path.stat().st_size, 0

    def __call__(self, item: Any) -> np.ndarray:
        if isinstance(item, np.ndarray):
            return item
        if isinstance(item, list):
            return np.concatenate([self(part) for part in item])
        self.loaded += math.prod(item.shape) * item.dtype.itemsize
        require_size(self.loaded, self.stored)
        text = item.dtype == object and item.dtype.metadata["vlen"] in (str, bytes)
        return item.asstr()[()] if text else item[()]


@contextmanager
def hdf5_table(path: Path, name: str) -> Iterator[Table]:
    with optional("h5py", "formats").File(path, "r") as file:
        arrays = datasets(file)
        if "episode_0.rewards" in arrays:
            raise InputError(
                "This is part of a Minari data set: name it main_data.hdf5, and give its folder."
            )
        if "num_episodes" in arrays and "rewards_0" in arrays:
            arrays = _d3rlpy_columns(arrays)
        steps = {column: x for column, x in arrays.items() if isinstance(x, list) or x.shape}
        yield array_table(
            name, {c: x for c, x in steps.items() if not c.startswith("metadata.")}, Loader(path)
        )


def _d3rlpy_columns(arrays: dict[str, Any]) -> dict[str, Any]:
    """d3rlpy stores FIELD_EPISODE, or FIELD_EPISODE_PART for tuples, and one `terminated` an episode."""
    fields: dict[str, dict[int, Any]] = defaultdict(dict)
    for path, array in arrays.items():
        if match := re.fullmatch(r"([a-z]+)_(\d+)(?:_(\d+))?", path):
            fields[match[1] + (f".{match[3]}" if match[3] else "")][int(match[2])] = array
    count = int(arrays["num_episodes"][()])
    columns = {field: [parts[episode] for episode in range(count)] for field, parts in fields.items()}
    lengths = np.array([len(rewards) for rewards in columns["rewards"]])
    require_size(int(lengths.sum()), 2**40)
    terminated = np.array([bool(flag[()]) for flag in columns.pop("terminated")])
    terminals, timeouts = np.zeros((2, lengths.sum()), bool)
    terminals[np.cumsum(lengths) - 1], timeouts[np.cumsum(lengths) - 1] = terminated, ~terminated
    return {**columns, "terminals": terminals, "timeouts": timeouts}
