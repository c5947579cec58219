"""RLlib's offline output: JSON lines of sample batches, and columns that it has compressed."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ope_jax.core.errors import InputError
from ope_jax.logs.formats.files import MAX_LINE_BYTES
from ope_jax.logs.formats.pickled import unpack
from ope_jax.logs.formats.table import Columns, Fetch, Table, array_table, flatten, is_rllib, listing

_LZ4 = "BCJNG"  # how base64 spells the start of an LZ4 frame


def is_output(path: Path) -> bool:
    """Whether a JSON file starts with a sample batch: `rewards` is then a list, not one number."""
    with path.open("rb") as file:
        line = next((line for line in iter(lambda: file.readline(MAX_LINE_BYTES), b"") if line.strip()), b"")
    return bool(re.search(rb'"type"\s*:\s*"(Sample|MultiAgent)Batch"|"rewards"\s*:\s*\[', line))


def json_table(path: Path, name: str) -> Table:
    policies: set[str] = set()
    with path.open(encoding="utf-8-sig") as file:
        lines = enumerate(iter(lambda: file.readline(MAX_LINE_BYTES), ""), 1)
        return batches_table(
            name, ((n, _batch(line, n, policies)) for n, line in lines if line.strip()), "line"
        )


def batches_table(name: str, numbered: Iterable[tuple[int, dict[str, Any]]], unit: str) -> Table:
    """From dicts of columns, each at some `unit` of the file."""
    batches: dict[str, dict[int, Any]] = defaultdict(dict)
    for number, batch in numbered:
        for column, cells in flatten(batch):
            batches[column][number] = cells

    def load(column: str) -> Any:
        if len(batches[column]) != len(batches["rewards"]):
            raise InputError(
                f"{column} is in only {len(batches[column]):,} of its {len(batches['rewards']):,} {unit}s."
            )
        parts = []
        for number, cells in batches[column].items():
            count, place = len(batches["rewards"][number]), f"{unit} {number:,}"
            parts.append(_unpack(cells, column, place) if isinstance(cells, str) else cells)
            if not hasattr(parts[-1], "__len__") or len(parts[-1]) != count:
                raise InputError(
                    f"{column} does not have one value for each of the {count} rewards at {place}."
                )
        if all(isinstance(part, np.ndarray) for part in parts):
            return np.concatenate(parts)
        return [cell for part in parts for cell in part]

    return array_table(name, {column: column for column in batches if column != "type"}, load)


def _batch(line: str, number: int, policies: set[str]) -> dict[str, Any]:
    try:
        batch = json.loads(line)
    except json.JSONDecodeError as error:
        raise InputError(
            f"Line {number:,} is not whole JSON, or is over {MAX_LINE_BYTES:,} bytes: {error.msg}."
        ) from None
    if isinstance(batch, dict) and isinstance(batch.get("policy_batches"), dict):
        policies.update(batch["policy_batches"])
        if len(policies) != 1:
            raise InputError(
                f"It logs {len(policies)} policies ({listing(sorted(policies))}); one is needed."
            )
        (batch,) = batch["policy_batches"].values()
    if not isinstance(batch, dict) or not isinstance(batch.get("rewards"), list):
        raise InputError(f"Line {number:,} is not a sample batch: it has no list of rewards.")
    return batch


def _unpack(cell: str, column: str, place: str) -> np.ndarray:
    try:
        return unpack(cell)
    except InputError as error:
        advice = " To go without it, set observation to none." if "obs" in column else ""
        raise InputError(f"{column} cannot be read at {place}: {str(error).rstrip('.')}.{advice}") from None


def decoded(table: Table) -> Table:
    """An RLlib table with its compressed cells unpacked and its one agent checked; any other as it is."""
    if not is_rllib(table.columns):
        return table
    agents = [column for column in ("agent_index", "agent_id") if column in table.columns]

    def fetch(request: Fetch) -> Columns:
        columns = table.fetch(replace(request, names=list(dict.fromkeys([*request.names, *agents]))))
        for column in agents:
            if len({str(agent) for agent in columns[column].tolist()}) > 1:
                raise InputError(f"{column} shows several agents; keep the rows of one.")
        start = request.span.start if request.span else 0
        for column, cells in columns.items():
            if cells.dtype == object and len(cells) and str(cells[0]).startswith(_LZ4):
                rows = enumerate(cells, start + 1)
                columns[column] = np.stack([_unpack(str(cell), column, f"row {row:,}") for row, cell in rows])
        return columns

    # A worker's file may well begin in the middle of an episode.
    return replace(table, fetch=fetch, defaults={"late": "drop"})
