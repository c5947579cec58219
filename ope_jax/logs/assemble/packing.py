"""The one packer: checked rows in, a `Log` out."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ope_jax.core.checks import require, require_agreement
from ope_jax.core.episode_keys import cluster_ids
from ope_jax.core.errors import InputError
from ope_jax.core.origin import Origin
from ope_jax.core.steps import Steps
from ope_jax.logs.assemble.drift import Drift
from ope_jax.logs.assemble.ordering import Count, Grouped, group
from ope_jax.logs.assemble.policy_columns import (
    PolicyColumns,
    combine,
    lists_choices,
    logging_policy,
    uniform_policy,
)
from ope_jax.logs.assemble.pooling import pooled, require_even
from ope_jax.logs.formats.sources import path_of
from ope_jax.logs.formats.values import Text, Values, comparable, spelt_out
from ope_jax.logs.log import Log
from ope_jax.logs.schema.actions import by_action, encode_actions, encode_choices, in_order
from ope_jax.logs.schema.observations import encode_observations, require_no_lost_confounder
from ope_jax.logs.schema.period import spell
from ope_jax.logs.schema.profile import logits_to_logp
from ope_jax.logs.schema.rows import Rows, size, take
from ope_jax.logs.schema.schema import Schema

MAX_SEGMENTS = 1000
WATCHED_ROWS = 2**20  # a longer log is thinned to look for a drift


@dataclass
class Packer:
    """Packs a log's episodes, all at once or batch after batch, and counts those that are not whole."""

    schema: Schema
    source: Any
    episodes: int = 0
    steps: int = 0
    packed: int = 0
    closing: int = 0
    late: Count = field(default_factory=Count)
    unfinished: Count = field(default_factory=Count)
    drift: Drift = field(default_factory=Drift)

    def pack(self, rows: Rows) -> Log | None:
        """`rows` hold whole episodes. None if all of them are left out."""
        grouped = group(rows, self.episodes, self.schema.layout)
        self.episodes += len(grouped.starts)
        self.steps += size(grouped.rows)
        self.closing += size(rows) - size(grouped.rows)
        if self.schema.period:
            grouped = grouped.keep(self.schema.period.holds(grouped.rows["time"][grouped.starts]))
        late = np.zeros(len(grouped.starts), bool)
        if "step" in rows:
            late = grouped.rows["step"][grouped.starts] != self.schema.first_step
        elif self.schema.seams.lost:
            late = grouped.rows["opens_file"][grouped.starts]
        if late.any():
            self.late.add(grouped, late, grouped.starts)
            grouped = grouped if self.schema.options.late == "keep" else grouped.keep(~late)
        if not len(grouped.starts):
            return None
        steps, candidates = _with_candidates(self._steps(grouped), grouped, self.schema)
        self.packed += len(grouped.starts)
        self._watch(steps, grouped)
        metrics = self.schema.layout.parts["reward"].columns
        return Log(
            steps,
            candidates,
            self.schema.names,
            self.schema.notes,
            grouped.ids,
            self._origin(),
            dict(zip(metrics, grouped.rows["reward"].T.copy(), strict=True)) if len(metrics) > 1 else {},
            _segments(grouped, self.schema) if "segment" in rows else {},
            self.schema.options.staying or any(role.startswith("choice:") for role in rows),
        )

    @property
    def _span(self) -> tuple[float, float] | None:
        """The times that the kept episodes may have, if the log has any."""
        (first, last), (since, until, _) = self.schema.times, self.schema.period or (-np.inf, np.inf, None)
        first, last = max(float(first), since), min(float(last), until)
        return (first, last) if first < last else None

    def _watch(self, steps: Steps, grouped: Grouped) -> None:
        every = slice(None, None, self.schema.rows // WATCHED_ROWS + 1)
        if span := self._span:
            position = (grouped.rows["time"][grouped.starts[every]] - span[0]) / (span[1] - span[0])
        else:
            position = (self.steps - len(steps.rewards) + grouped.starts[every]) / self.schema.rows
        self.drift.add(position, np.add.reduceat(steps.rewards, grouped.starts, dtype=float)[every])

    def _spell(self, position: float) -> str:
        if span := self._span:
            return "about " + spell(span[0] + position * (span[1] - span[0]))
        return f"about step {int(position * self.schema.rows):,} of the log"

    def _origin(self) -> Origin:
        layout, space = self.schema.layout, self.schema.observations
        return Origin(
            path_of(self.source),
            layout.parts["reward"].columns[0],
            tuple(each.name for each in space.columns),
            space.feature_names,
            space.columns[0].categories if space.states else (),
            self.schema.actions.labels,
            "/".join(layout.parts["segment"].columns) if "segment" in layout.parts else None,
            moving=self.schema.options.last is not None,
        )

    def close(self, last: Log | None) -> Log:
        """The last batch, with the notes that count over the whole log."""
        notes = [
            f"{self.closing:,} rows have no action and close their episode: their reward counts for its last step."
        ] * bool(self.closing)
        if period := self.schema.period:
            if not (self.packed or self.late.episodes):
                raise period.empty()
            first, end = self._span or self.schema.times
            notes.append(
                f"The window runs from {spell(first)} to {spell(end)}; the log ends at {spell(period.logged[1])}."
            )
        notes += self.drift.notes(self.schema.layout.parts["reward"].columns[0], self._spell)
        if self.late.episodes:
            how = (
                "may start late, as they open a file and RLlib lost rows between files"
                if self.schema.seams.lost
                else f"start late, after step {self.schema.first_step}"
            )
            found = f"{self.late.episodes:,} of {self.episodes:,} episodes {how} ({self.late})"
            if self.schema.options.late in (None, "refuse") or not self.packed:
                raise InputError(
                    f"{found}: their first steps are missing. Set late to 'drop' to leave them out, "
                    "or to 'keep' to take them as whole episodes."
                )
            dropped = f"They are left out: {self.late.steps:,} of {self.steps:,} steps."
            kept = "They are counted here as whole episodes, though their first rewards are missing."
            notes.append(f"{found}. {kept if self.schema.options.late == 'keep' else dropped}")
        if self.unfinished.episodes:
            notes.append(
                f"{self.unfinished.episodes:,} of {self.episodes:,} episodes never finish: their last row "
                f"has no end flag ({self.unfinished})."
            )
        assert last is not None  # only late episodes are left out
        return replace(last, notes=(*last.notes, *notes))

    def _steps(self, grouped: Grouped) -> Steps:
        schema, rows = self.schema, grouped.rows
        fields: dict[str, Any] = {}
        if "action" in rows:
            fields["actions"] = encode_actions(
                rows["action"], schema.actions, schema.layout.title("action"), grouped.place
            )
        fields |= _behavior(grouped, fields.get("actions"), schema)
        if "truncated" in rows:
            cut = fields["truncated"] = rows["truncated"][grouped.lasts]
            if "terminated" in rows:
                fields["terminated"] = rows["terminated"][grouped.lasts]
            else:
                fields["terminated"] = ~cut & ("episode" in rows or "step" in rows)
            if schema.seams.broken:  # the rows at the time limit were dropped, with their flags
                cut = fields["truncated"] = cut | ~fields["terminated"]
            self.unfinished.add(grouped, ~fields["terminated"] & ~cut, grouped.lasts)
        if "observation/0" in rows:
            fields["observations"], _ = encode_observations(rows, "observation", schema.observations)
            if not schema.propensities and schema.actions.discrete and "logger" not in rows:
                require_no_lost_confounder(rows, grouped.starts, fields["actions"], schema.observations)
        if "next_observation/0" in rows:
            final, empty = encode_observations(
                take(rows, grouped.lasts), "next_observation", schema.observations
            )
            fields["final_observations"] = _checked_final(final, empty, fields, grouped, schema)
        if "row_weight" in rows:
            fields["weights"] = _per_episode(grouped, "row_weight", schema)
        if "cluster" in rows:
            fields["clusters"] = _cluster_ids(_per_episode(grouped, "cluster", schema))
        numbers = self.packed + np.arange(len(grouped.starts))
        rewards = rows["reward"] if rows["reward"].ndim == 1 else rows["reward"][:, 0].copy()
        return Steps(rewards=rewards, lengths=grouped.lengths, numbers=numbers, **fields)


def _checked_final(
    final: np.ndarray, empty: np.ndarray, fields: dict[str, Any], grouped: Grouped, schema: Schema
) -> np.ndarray:
    title = schema.layout.title("next_observation")
    if final.shape[1:] != fields["observations"].shape[1:]:
        raise InputError(f"{title} has shape {final.shape[1:]}, unlike {schema.layout.title('observation')}.")
    needed = empty & ~fields.get("terminated", np.True_)
    rule = "an episode that has not terminated needs it. To go without, set next_observation to none"
    require(
        ~needed, np.broadcast_to("empty", len(final)), title, lambda i: grouped.place(grouped.lasts[i]), rule
    )
    return final


def _policy_columns(
    grouped: Grouped, roles: list[str], actions: np.ndarray | None, schema: Schema
) -> PolicyColumns:
    """A policy from its `prob`, `logp` and `probs` parts, which must agree."""
    prob, logp, probs = map(grouped.rows.get, roles)
    if probs is None:
        return PolicyColumns(prob, logp)
    policy = PolicyColumns(prob, logp, by_action(probs, roles[2], schema.layout, schema.actions))
    if prob is not None or logp is not None:
        role = roles[0] if logp is None else roles[1]
        title, entry = (
            schema.layout.title(role),
            f"the logged action's entry in {schema.layout.title(roles[2])}",
        )
        require_agreement(
            grouped.rows[role], logp is not None, policy.chosen(actions), title, entry, grouped.place
        )
    return policy


def _behavior(grouped: Grouped, actions: Any, schema: Schema) -> dict[str, np.ndarray | None]:
    rows = grouped.rows
    fields: dict[str, np.ndarray | None] = {}
    if "action_mask" in rows:
        mask = fields["action_mask"] = by_action(
            rows["action_mask"], "action_mask", schema.layout, schema.actions
        )
        rule = f"{schema.layout.title('action_mask')} says that this action was not available"
        require(
            PolicyColumns(probs=mask).chosen(actions),
            actions,
            schema.layout.title("action"),
            grouped.place,
            rule,
        )
    if not schema.propensities:
        return fields
    policy = _policy_columns(grouped, ["behavior_prob", "behavior_logp", "behavior_probs"], actions, schema)
    if schema.logits and policy.probs is None:
        every, chosen = logits_to_logp(rows["behavior_logits"], actions)
        unlogged = policy.prob is None and policy.logp is None
        policy = replace(policy, probs=np.exp(every), logp=chosen if unlogged else policy.logp)
    return fields | {
        "behavior_logp": policy.write_logp(actions, np.empty(size(rows))),
        "behavior_probs": policy.probs,
    }


def _with_candidates(steps: Steps, grouped: Grouped, schema: Schema) -> tuple[Steps, Any]:
    policies = [_candidate(name, steps, grouped, schema) for name in schema.layout.candidates]
    if "logger" in grouped.rows:
        title, loggers = schema.layout.title("logger"), _per_episode(grouped, "logger", schema).compact()
        if "segment" in grouped.rows:
            segments = grouped.rows["segment"][grouped.starts].compact()
            require_even(
                loggers, segments.codes[:, None] == np.arange(len(segments.labels[:MAX_SEGMENTS])), title
            )
        by_name = dict(zip(schema.layout.candidates, policies, strict=True))
        steps = pooled(steps, loggers, by_name, title, grouped.place)
    choosing = lists_choices(schema.actions, steps.actions)
    listed = any(policy.probs is not None or (choosing and policy.choice is not None) for policy in policies)
    for baseline in schema.options.baselines:
        if baseline == "uniform":
            policies.append(uniform_policy(steps, schema.actions, schema.options.action_range, listed))
            continue
        if steps.behavior_logp is None:
            if len(schema.names) > 1:
                raise InputError(
                    "Without logged probabilities the logging baseline can only be evaluated alone. "
                    "Leave it out: every report gives the logged value."
                )
            # Its ratio to itself is 1, whatever the probabilities were.
            steps = replace(steps, behavior_logp=np.zeros(len(steps.rewards)))
        policies.append(logging_policy(steps))
    return steps, combine(policies, steps, schema.actions)


def _candidate(name: str, steps: Steps, grouped: Grouped, schema: Schema) -> PolicyColumns:
    if (role := f"choice:{name}") not in grouped.rows:
        return _policy_columns(
            grouped, [f"{form}:{name}" for form in ("prob", "logp", "probs")], steps.actions, schema
        )
    title = schema.layout.title(role)
    choice = encode_choices(
        grouped.rows[role], np.asarray(steps.actions), schema.actions, title, grouped.place
    )
    if steps.action_mask is not None:
        rule = f"{schema.layout.title('action_mask')} says that this action was not available"
        require(PolicyColumns(probs=steps.action_mask).chosen(choice), choice, title, grouped.place, rule)
    return PolicyColumns(choice=choice)


def _segments(grouped: Grouped, schema: Schema) -> dict[str, np.ndarray]:
    """An episode belongs where its first step does: what comes later may follow from its actions."""
    text = grouped.rows["segment"][grouped.starts].compact()
    if len(text.labels) > MAX_SEGMENTS:
        raise InputError(
            f"{schema.layout.title('segment')} has {len(text.labels):,} different values; the limit is "
            f"{MAX_SEGMENTS:,} segments. Group them into fewer."
        )
    rows = np.split(np.argsort(text.codes, kind="stable"), np.cumsum(np.bincount(text.codes))[:-1])
    found = dict(zip(text.labels, rows, strict=True))
    return {label: found[label] for label in in_order(found)}


def _per_episode(grouped: Grouped, role: str, schema: Schema) -> Values:
    column = grouped.rows[role]
    same = comparable(column) == np.repeat(comparable(column)[grouped.starts], grouped.lengths)
    if not same.all():
        rule = f"it must be the same throughout an episode. If it is something else, set {role} to none"
        require(same, spelt_out(column), schema.layout.title(role), grouped.place, rule)
    return column[grouped.starts]


def _cluster_ids(clusters: Values) -> np.ndarray:
    return cluster_ids(clusters.labels)[clusters.codes] if isinstance(clusters, Text) else clusters
