"""ReAgent's tables: its own names for the columns, sparse maps of features, and the possible actions by name."""

import json
from dataclasses import replace
from typing import Any

import numpy as np

from ope_jax.logs.formats.table import Columns, Fetch, Table
from ope_jax.logs.formats.values import as_text, is_empty, label


def decoded(table: Table) -> Table:
    """A ReAgent table with the standard names as its defaults; any other as it is."""
    tops = {column.partition(".")[0] for column in table.columns}
    if not {"mdp_id", "sequence_number", "state_features", "action", "reward"} <= tops:
        return table
    logged = [name for name in ("action_probability", "propensity") if name in tops]
    listed = ["possible_actions"] * ("possible_actions" in table.columns)
    seen = table.fetch(Fetch([*logged, *listed], listed)) if logged or listed else {}
    offers = {text: json.loads(text or "[]") for text in as_text(seen[listed[0]]).labels} if listed else {}
    named = {
        text: list(map(_name, each))
        for text, each in offers.items()
        if any(isinstance(x, str | dict) for x in each)
    }
    masks = {
        f"action_mask[{name}]": name for name in sorted({name for each in named.values() for name in each})
    }
    parts = [column for column in table.columns if column.startswith("action.")]
    chosen = parts if masks else []  # a map is then one of several to choose from

    def fetch(request: Fetch) -> Columns:
        own = [name for name in request.names if name not in masks and not (chosen and name == "action")]
        columns = table.fetch(
            replace(
                request,
                names=[*own, *chosen, *listed * bool(masks)],
                ids=[*request.ids, *listed * bool(masks)],
            )
        )
        if chosen:
            maps = (
                dict(zip(chosen, row, strict=True))
                for row in zip(*(columns[part] for part in chosen), strict=True)
            )
            columns["action"] = np.array(
                [_name({part[7:]: x for part, x in each.items()}) or None for each in maps], object
            )
        if masks:
            offered = as_text(columns[listed[0]])
            for column in masks.keys() & request.names:
                columns[column] = np.array([masks[column] in named.get(text, ()) for text in offered.labels])[
                    offered.codes
                ]
        # What a sparse map leaves out is 0, unless it is the whole action of a closing row.
        acted = ~np.all([is_empty(columns[part]) for part in parts if part in columns], 0)
        for name, cells in columns.items():
            if name.startswith(("state_features.", "action.")) and cells.dtype.kind == "f":
                columns[name] = np.where(np.isnan(cells) & (acted | (name not in parts)), 0, cells)
            elif name == "possible_actions_mask":  # it is left empty at an episode's last step
                columns[name] = np.where(cells.any(1, keepdims=True), cells, 1)
        return columns

    roles: dict[str, tuple[str, ...]] = {
        "episode": ("mdp_id",),
        "time": ("sequence_number",),
        "step": (),
        "observation": ("state_features",),
    }
    roles["behavior_prob"] = tuple(name for name in logged if not is_empty(seen[name]).all())[:1]
    flags = ["possible_actions_mask"] * ("possible_actions_mask" in tops) + listed * (
        any(offers.values()) and not masks
    )
    roles |= {"action_mask": tuple(flags[:1])} if flags else {}
    columns = (
        [column for column in table.columns if column not in chosen] + ["action"] * bool(chosen) + list(masks)
    )
    return replace(table, columns=columns, fetch=fetch, defaults={"columns": roles})


def _name(action: Any) -> str:
    if not isinstance(action, dict):
        return label(action)
    return " ".join(f"{part}={label(x)}" for part, x in sorted(action.items()) if label(x))
