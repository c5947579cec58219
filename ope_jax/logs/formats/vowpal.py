"""Vowpal Wabbit's JSON logs of contextual bandits, with discrete or continuous actions."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from ope_jax.core.checks import SUM_TOLERANCE
from ope_jax.core.errors import InputError
from ope_jax.logs.formats.database import Connection, fields_of, identifier, sql_table
from ope_jax.logs.formats.table import Table

MAX_LISTED = 10_000


def is_log(columns: Sequence[str]) -> bool:
    return "_label_cost" in columns or "_label_ca.cost" in columns


def table(connection: Connection, records: str, name: str) -> Table:
    """The records under the standard names, with the shared context and any other fields beside them."""
    fields = fields_of(connection, records)
    source, notes = records, []
    if "_skipLearn" in fields:
        source = f"(FROM {records} WHERE _skipLearn IS NOT TRUE)"
        if skipped := _scalar(connection, f"SELECT count(*) FROM {records} WHERE _skipLearn"):
            notes.append(f"{name}: {skipped:,} events are marked _skipLearn and are left out.")
    continuous = "_label_ca.cost" in fields
    labels = ("cost", "action", "pdf_value") if continuous else ("cost", "Action", "probability")
    needed = [("_label_ca." if continuous else "_label_") + label for label in labels]
    if missing := [label for label in needed if label not in fields]:
        raise InputError(f"This Vowpal Wabbit log has no {missing[0]}.")
    cost, action, prob = (f"{fields[label][0]}::DOUBLE" for label in needed)
    columns = {
        "reward": f"0 - {cost}",
        "action": action if continuous else f"{action} - 1",
        "behavior_prob": prob,
    }
    if "pdrop" in fields:
        columns["row_weight"] = "1 / (1 - coalesce(pdrop::DOUBLE, 0))"
    if not continuous and "a" in fields:
        columns |= _distribution(connection, source, "p" in fields)
    for field, (sql, kind) in fields.items():
        if field.startswith("c.") and not field.startswith("c._"):
            columns |= _features(field, sql, kind)
        elif field not in (*needed, *columns, "a", "p", "o", "pdrop") and not field.startswith(("_", "c.")):
            columns[field] = sql
    items = ", ".join(f"{sql} AS {identifier(column)}" for column, sql in columns.items())
    defaults = {"actions": "continuous"} if continuous else {}
    found = sql_table(connection, f"(SELECT {items} FROM {source})", name)
    return replace(found, defaults=defaults, notes=tuple(notes))


def _scalar(connection: Connection, query: str) -> Any:
    return connection.execute(query).fetchall()[0][0]


def _distribution(connection: Connection, source: str, has_probs: bool) -> dict[str, str]:
    """`a` lists the available actions, counted from 1, and `p` their probabilities in that order."""
    count = int(_scalar(connection, f"SELECT max(list_max(a::BIGINT[])) FROM {source}") or 0)
    sums = f"abs(list_sum(p::DOUBLE[]) - 1) <= {SUM_TOLERANCE}"
    whole = f"SELECT bool_and(coalesce({sums} AND len(p) = len(a), false))"
    if not 0 < count <= MAX_LISTED or not has_probs or not _scalar(connection, f"{whole} FROM {source}"):
        return {}  # only the leading actions were logged
    each = f"FOR i IN range(1, {count + 1})"
    return {
        "behavior_probs": f"[coalesce(p[list_position(a::BIGINT[], i)]::DOUBLE, 0) {each}]",
        "action_mask": f"[list_contains(a::BIGINT[], i) {each}]",
    }


def _features(name: str, sql: str, kind: Any) -> Iterator[tuple[str, str]]:
    """A feature that an event leaves out is 0 or absent. A namespace may be a list of objects."""
    if kind.id == "list" and kind.children[0][1].id == "struct":
        for child, inner in kind.children[0][1].children:
            first = f"list_any_value([item.{identifier(child)} FOR item IN {sql}])"
            yield from _features(f"{name}.{child}", first, inner)
    elif kind.id in ("double", "bigint", "ubigint", "boolean"):
        yield name, f"coalesce({sql}::DOUBLE, 0)"
    else:
        yield name, sql if kind.id == "list" else f"coalesce({sql}::VARCHAR, 'absent')"
