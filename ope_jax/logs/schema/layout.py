"""Which column plays which part, decided from the names alone."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from ope_jax.core.errors import InputError, suggest
from ope_jax.logs.formats.table import key, listing, natural
from ope_jax.logs.schema.names import GROUPS, IDS, PER_ACTION, ROLES, check_near_misses, default_patterns

_CANDIDATE = re.compile(r"\s*(probs|prob|logp|choice)[\s_-]+(\S.*?)\s*", re.IGNORECASE)
_BRACKETS = re.compile(r"(.*?)\s*\[(.+)\]")


@dataclass(frozen=True)
class RoleColumns:
    """The columns that hold one thing."""

    columns: tuple[str, ...]
    labels: tuple[str, ...] = ()  # the action that each column is about, if there is one for each action


@dataclass(frozen=True)
class Layout:
    parts: dict[str, RoleColumns]  # by role, or for a candidate by its form and name, as in "prob:NAME"
    unused: tuple[str, ...]
    declined: frozenset[str]  # roles that the user said the log does not have
    named: frozenset[str]  # parts that the user chose
    suspect: str | None = None  # see `suspected_time`

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for part in self.parts.values() for column in part.columns))

    @property
    def candidates(self) -> list[str]:
        return list(dict.fromkeys(role.partition(":")[2] for role in self.parts if ":" in role))

    @property
    def distributions(self) -> list[str]:
        return [role for role in self.parts if role in PER_ACTION or role.startswith("probs:")]

    @property
    def needs_time(self) -> bool:
        """Otherwise times only serve to notice a drift, and a column that holds none is passed over."""
        return "time" in self.named or ("episode" in self.parts and "step" not in self.parts)

    def title(self, role: str) -> str:
        """What the log calls a part."""
        return listing(self.parts[role].columns, 3)


def find_layout(columns: Sequence[str], chosen: Mapping[str, Any]) -> Layout:
    """Match the user's `chosen` columns first, then the standard names among those left."""
    parts: dict[str, RoleColumns] = {}
    declined = {key(name) for name, patterns in chosen.items() if not patterns} - {"reward"}
    if declined & {"behavior_prob", "behavior_logp"}:
        declined |= {"behavior_prob", "behavior_logp", "behavior_logits"}
    for name, patterns in chosen.items():
        role = _role(name)
        if patterns:
            parts[role] = _chosen_part(role, patterns, columns)
    named = frozenset(parts)

    def free(shared: Sequence[str] = ("segment",)) -> list[str]:
        taken = {column for role, part in parts.items() if role not in shared for column in part.columns}
        return [column for column in columns if column not in taken and key(column) not in declined]

    for role, patterns in default_patterns(columns).items():
        if role not in parts and role not in declined:
            # A column such as state_next would show the future to the models.
            left = [
                c
                for c in free()
                if role != "observation" or "next" not in key(c).partition(".")[0].split("_")
            ]
            found = _per_action(role, left) if role in PER_ACTION else None
            for family in patterns:
                matches = tuple(
                    c for pattern in family.split() for c in matching(pattern, left, role in GROUPS)
                )
                found = found or (RoleColumns(matches) if matches else None)
            if found:
                parts[role] = found
    parts |= {role: part for role, part in _candidates(free()).items() if role not in parts}
    _pair_observations(parts, named)
    layout = Layout(parts, tuple(free(())), frozenset(declined), named)
    _check(layout, columns)
    return layout


def _role(name: str) -> str:
    if key(name) in ROLES:
        return key(name)
    if match := _CANDIDATE.fullmatch(name):
        return f"{match[1].lower()}:{match[2]}"
    raise InputError(
        f"{name!r} is not a standard column name: {suggest(name, [*ROLES, 'choice_NAME', 'prob_NAME'])}"
    )


def matching(pattern: str, columns: Sequence[str], many: bool) -> list[str]:
    """The column of that name, or else the fields nested in it or the columns that fit it as a pattern."""
    wanted = key(pattern)
    exact = [c for c in columns if c == pattern] or [c for c in columns if key(c) == wanted]
    if exact or not many:
        return [c for c in columns if key(c) == wanted] if exact else []
    found = [c for c in columns if key(c).startswith(wanted + ".") or fnmatchcase(key(c), wanted)]
    numbered = len({key(column).rstrip("0123456789") for column in found}) == 1
    return sorted(found, key=lambda column: natural(key(column))) if numbered else found


def _chosen_part(role: str, patterns: Sequence[str], columns: Sequence[str]) -> RoleColumns:
    per_action = role in PER_ACTION or role.startswith("probs:")
    found: list[str] = []
    for pattern in patterns:
        matches = (
            [pattern] if pattern in columns else matching(pattern, columns, per_action or role in GROUPS)
        )
        if not matches:
            raise InputError(f"There is no column {pattern!r}: {suggest(pattern, columns[:200])}")
        found += matches
    if not per_action or len(found) == 1 or len(patterns) > 1:
        return RoleColumns(tuple(found))
    # What a pattern's star stands for, or a nested field's name, is the action.
    before, _, after = patterns[0].strip().partition("*")
    return RoleColumns(tuple(found), tuple(c[len(before) : len(c) - len(after)].strip(".[] ") for c in found))


def _per_action(role: str, columns: Sequence[str]) -> RoleColumns | None:
    stem = role.removesuffix("s").replace("_", r"[\s_-]+")
    form = re.compile(rf"{stem}s?\s*\[(.+)\]|{stem}s?[\s_.-](.+)", re.IGNORECASE)
    found = {c: match[1] or match[2] for c in columns if (match := form.fullmatch(c.strip()))}
    return RoleColumns(tuple(found), tuple(found.values())) if len(found) > 1 else None


def _candidates(columns: Sequence[str]) -> dict[str, RoleColumns]:
    parts: dict[str, RoleColumns] = {}
    matches = {column: match for column in columns if (match := _CANDIDATE.fullmatch(column))}
    splits = {
        column: re.fullmatch(r"(.+?)\.(.+)", match[2]) or re.fullmatch(r"(.+)[\s_](.+)", match[2])
        for column, match in matches.items()
        if match[1].lower() == "probs"
    }
    sizes = Counter(split[1] for split in splits.values() if split)
    for column, match in matches.items():
        form, name = match[1].lower(), match[2]
        split = _BRACKETS.fullmatch(name) if form.startswith("prob") else None
        if not split and (loose := splits.get(column)) and sizes[loose[1]] > 1:
            split = loose
        role = f"probs:{split[1]}" if split else f"{form}:{name}"
        before = parts.get(role, RoleColumns(()))
        parts[role] = RoleColumns((*before.columns, column), (*before.labels, split[2]) if split else ())
    return parts


def _pair_observations(parts: dict[str, RoleColumns], named: frozenset[str]) -> None:
    """Keep the next observation only if its columns answer to the observation's."""
    now, after = (parts.get(role, RoleColumns(())).columns for role in ("observation", "next_observation"))
    if "next_observation" in named:
        if len(now) != len(after):
            raise InputError(f"observation has {len(now)} columns, but next_observation has {len(after)}.")
        return
    parts.pop("next_observation", None)
    by_name = {re.sub(r"^(next|new)_", "", key(column)): column for column in after}
    if now and all(key(column) in by_name for column in now):
        parts["next_observation"] = RoleColumns(tuple(by_name[key(column)] for column in now))


def _check(layout: Layout, columns: Sequence[str]) -> None:
    repeats = Counter(map(key, columns))
    chosen = {
        part.columns[0]
        for role, part in layout.parts.items()
        if role in layout.named and len(part.columns) == 1
    }
    chosen |= {column for role in layout.named & set(GROUPS) for column in layout.parts[role].columns}
    for column in layout.columns:
        if repeats[key(column)] > 1 and (
            columns.count(column) > 1 or not (column in chosen or _CANDIDATE.fullmatch(column))
        ):
            advice = (
                "Keep one."
                if columns.count(column) > 1
                else "Name the one that you mean in columns, as it is spelt."
            )
            raise InputError(f"There are {repeats[key(column)]} columns named {column!r}. {advice}")
    for role, part in layout.parts.items():
        if (
            len(part.columns) > 1
            and role not in (*GROUPS, *IDS, "reward", "segment")
            and role not in layout.distributions
        ):
            raise InputError(f"{role.replace(':', '_')} is one column, not {layout.title(role)}.")
    outcomes = {
        column
        for role in ("action", "reward")
        if role in layout.parts
        for column in layout.parts[role].columns
    }
    for column in outcomes.intersection(layout.parts["segment"].columns if "segment" in layout.parts else ()):
        raise InputError(f"by is {column!r}, but a segment must be known before the action is taken.")
    check_near_misses({*layout.parts, *layout.declined}, layout.unused, columns)
    choices = [role for role in layout.parts if role.startswith("choice:")]
    if (about := layout.distributions + choices) and "action" not in layout.parts:
        raise InputError(f"{layout.title(about[0])} cannot be used without an action column.")
    for role in layout.parts:
        if ":" in role and (twin := f"choice:{role.partition(':')[2]}") in set(choices) - {role}:
            raise InputError(f"{layout.title(twin)} and {layout.title(role)} name one candidate. Rename one.")
