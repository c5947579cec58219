"""Minari data sets, in their HDF5, Arrow or Parquet storage."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ope_jax.core.errors import InputError, optional
from ope_jax.logs.formats.archives import Loader, datasets
from ope_jax.logs.formats.table import Table, array_table, natural

Episode = dict[str, Callable[[], np.ndarray]]


def data_folder(path: Path) -> Path | None:
    """The folder with a data set's metadata, given the data set, that folder or its HDF5 file."""
    for folder in (
        (path / "data", path) if path.is_dir() else (path.parent,) * (path.name == "main_data.hdf5")
    ):
        if (folder / "main_data.hdf5").is_file() or (
            (folder / "metadata.json").is_file() and (folder / "0").is_dir()
        ):
            return folder
    return None


@contextmanager
def minari_table(folder: Path, name: str) -> Iterator[Table]:
    with ExitStack() as stack:
        described, stored = folder / "metadata.json", folder / "main_data.hdf5"
        file: Any = (
            stack.enter_context(optional("h5py", "formats").File(stored, "r")) if stored.exists() else None
        )
        metadata = (
            json.loads(described.read_text("utf-8")) if described.exists() else dict(file.attrs)
        )  # before 0.5
        if missing := {"observation_space", "action_space", "total_episodes"} - metadata.keys():
            raise InputError(
                f"This Minari data set does not give its {min(missing)}: put its metadata.json in place."
            )
        spaces = {kind: json.loads(metadata[f"{kind}_space"]) for kind in ("observation", "action")}
        shapes = dict(shape for kind, space in spaces.items() for shape in _shapes(f"{kind}s", space))
        numbers, load = range(metadata["total_episodes"]), Loader(stored if file else described)
        episodes = [
            _hdf5_episode(file[f"episode_{i}"], load) if file else _arrow_episode(folder / str(i))
            for i in numbers
        ]
        if not episodes:
            raise InputError("The log is empty: the data set has no episodes.")
        lengths = [len(episode["rewards"]()) for episode in episodes]
        order = {column: i for i, column in enumerate(shapes)}
        columns = sorted(episodes[0], key=lambda column: order.get(column, len(order)))
        columns += [f"next_{column}" for column in columns if column.startswith("observations")]
        loaders = {column: partial(_column, episodes, lengths, column, shapes) for column in columns}
        ids = {"episode": lambda: np.repeat(np.arange(len(lengths)), lengths)}
        steps = {"step": lambda: np.concatenate([np.arange(length) for length in lengths])}
        table = array_table(name, {**ids, **steps, **loaders}, lambda loader: loader())
        # In the order of the space's own parts, which is how Gymnasium flattens it.
        roles = {kind: tuple(column for column in shapes if column.startswith(kind)) for kind in spaces}
        roles["next_observation"] = tuple(f"next_{column}" for column in roles["observation"])
        yield replace(table, defaults=_action_options(spaces["action"]) | {"columns": roles})


def _shapes(name: str, space: dict[str, Any]) -> Iterator[tuple[str, tuple[int, ...] | None]]:
    """Each leaf of a Gymnasium space, with the shape of one value if it is a Box."""
    inner = space.get("subspaces")
    if inner is None:
        yield name, tuple(space["shape"]) if space["type"] == "Box" else None
        return
    for part, subspace in inner.items() if isinstance(inner, dict) else enumerate(inner):
        yield from _shapes(f"{name}.{part}", subspace)


def _action_options(space: dict[str, Any]) -> dict[str, Any]:
    if space["type"] == "Discrete":
        start, count = space.get("start", 0), space["n"]
        return {"actions": list(range(start, start + count)) if start else count}
    if space["type"] == "MultiDiscrete":
        return {"sizes": tuple(np.ravel(space["nvec"]).tolist())}
    if space["type"] != "Box" or "float" not in space["dtype"]:
        return {}
    low, high = np.unique(space["low"]), np.unique(space["high"])
    cube = len(low) == len(high) == 1 and np.isfinite(high - low).all()
    return {"actions": "continuous"} | ({"action_range": (low.item(), high.item())} if cube else {})


def _hdf5_episode(group: Any, load: Loader) -> Episode:
    return {path.replace("_index_", ""): partial(load, array) for path, array in datasets(group).items()}


def _arrow_episode(folder: Path) -> Episode:
    """Here every column has one row more than the episode has steps."""
    arrow = optional("pyarrow", "frames")
    files = sorted(folder.glob("part-*"), key=lambda path: natural(path.name))
    if not files:
        raise InputError(f"Episode {folder.name} has no data file.")
    reader = optional("pyarrow.parquet" if files[0].suffix == ".parquet" else "pyarrow.feather", "frames")
    table = arrow.concat_tables([reader.read_table(file) for file in files])
    while any(arrow.types.is_struct(field.type) for field in table.schema):
        table = table.flatten()

    def load(name: str) -> np.ndarray:
        column = table[name].combine_chunks()
        if hasattr(column.type, "list_size"):
            cells = column.flatten().to_numpy(zero_copy_only=False).reshape(len(column), -1)
        else:
            cells = column.to_numpy(zero_copy_only=False)
        return cells if name.startswith(("observations", "infos")) else cells[:-1]

    return {name: partial(load, name) for name in table.column_names}


def _column(episodes: list[Episode], lengths: list[int], column: str, shapes: dict[str, Any]) -> np.ndarray:
    stored = column.removeprefix("next_")
    parts = []
    for episode, length in zip(episodes, lengths, strict=True):
        cells = episode[stored]()
        if (shape := shapes.get(stored)) is not None:
            if cells.dtype == object or cells.size != len(cells) * np.prod(shape):
                raise InputError(f"{stored} holds JPEG images, which are not read. Set observation to none.")
            cells = cells.reshape(len(cells), *shape)
        # The first observation and the first info come from the reset, before any action.
        parts.append(cells[:length] if column.startswith("observations") else cells[len(cells) - length :])
    return np.concatenate(parts)
