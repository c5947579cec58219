"""RLlib's offline output: JSON lines of sample batches, and columns that it has compressed."""

import json
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ope_jax.core.errors import InputError
from ope_jax.logs.formats.files import MAX_LINE_BYTES
from ope_jax.logs.formats.pickled import unpack
from ope_jax.logs.formats.table import Columns, Fetch, Table, array_table, flatten, listing

_LZ4 = "BCJNG"  # how base64 spells the start of an LZ4 frame


def is_output(path: Path) -> bool:
    """Whether a JSON file starts with a sample batch: `rewards` is then a list, not one number."""
    with path.open("rb") as file:
        line = next((line for line in iter(lambda: file.readline(MAX_LINE_BYTES), b"") if line.strip()), b"")
    return bool(re.search(rb'"type"\s*:\s*"(Sample|MultiAgent)Batch"|"rewards"\s*:\s*\[', line))


def json_table(path: Path, name: str) -> Table:
    batches: dict[str, list[tuple[int, Any, int]]] = defaultdict(list)
    policies: set[str] = set()
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES), ""), 1):
            if line.strip():
                batch = _batch(line, number, policies)
                for column, cells in flatten(batch):
                    batches[column].append((number, cells, len(batch["rewards"])))
    lines = len(batches["rewards"])

    def load(column: str) -> Any:
        if len(batches[column]) != lines:
            raise InputError(f"{column} is in only {len(batches[column]):,} of its {lines:,} lines.")
        parts = []
        for number, cells, count in batches[column]:
            parts.append(_unpack(cells, column, f"line {number:,}") if isinstance(cells, str) else cells)
            if not hasattr(parts[-1], "__len__") or len(parts[-1]) != count:
                raise InputError(
                    f"{column} does not have one value for each of the {count} rewards at line {number:,}."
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
    if not {"eps_id", "rewards"} <= set(table.columns):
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
