"""RLlib's default output: Parquet with one column, each cell an episode or a chunk of one, packed by msgpack."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgpack
import numpy as np

from ope_jax.core.errors import InputError
from ope_jax.logs.formats.database import Connection, parquet_rows
from ope_jax.logs.formats.rllib import batches_table
from ope_jax.logs.formats.table import Table


def table(connection: Connection, path: Path, name: str) -> Table:
    cells = connection.execute(f"SELECT item FROM {parquet_rows(path)}").fetchall()
    return batches_table(name, _batches(cells), "packed episode")


def _batches(cells: list[tuple[Any]]) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, (cell,) in enumerate(cells, 1):
        try:
            episode = msgpack.unpackb(cell, object_hook=_array, strict_map_key=False)
            batch = _batch(episode)
        except (ValueError, TypeError, LookupError):
            raise InputError(
                f"Its one column is 'item', as in RLlib's packed episodes, but row {number:,} is not one agent's."
            ) from None
        if batch["rewards"]:
            yield number, batch


def _batch(episode: dict[str, Any]) -> dict[str, Any]:
    def own(buffer: dict[str, Any]) -> list[Any]:
        return list(buffer["data"][buffer["lookback"] :])  # what comes before is the last chunk's

    observations, rewards = own(episode["observations"]), own(episode["rewards"])
    last = np.arange(len(rewards)) == len(rewards) - 1
    return {
        "eps_id": [episode["id_"]] * len(rewards),
        "t": episode["t_started"] + np.arange(len(rewards)),
        "obs": observations[:-1],
        "new_obs": observations[1:],
        "actions": own(episode["actions"]),
        "rewards": rewards,
        "terminateds": last & bool(episode["is_terminated"]),
        "truncateds": last & bool(episode["is_truncated"]),
        "infos": own(episode["infos"])[1:],  # the first comes from the reset
        **{key: own(buffer) for key, buffer in episode["extra_model_outputs"].items()},
    }


def _array(packed: dict[Any, Any]) -> Any:
    """As msgpack-numpy writes them. An array of objects is a pickle there, and is left out."""
    if b"nd" not in packed:
        return packed
    if not isinstance(packed[b"type"], str) or not re.fullmatch(r"[<>|=][biuf][1248]", packed[b"type"]):
        return None
    values = np.frombuffer(packed[b"data"], packed[b"type"])
    return values.reshape(packed[b"shape"]) if packed[b"nd"] else values[0]
