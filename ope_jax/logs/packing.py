"""The one packer: checked rows in, a `Log` out."""

import hashlib
import os
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ope_jax.core.checks import SUM_TOLERANCE, require
from ope_jax.core.errors import InputError
from ope_jax.core.log import Log, Origin
from ope_jax.core.steps import Steps
from ope_jax.logs.actions import by_action, encode_actions
from ope_jax.logs.observations import encode_observations, feature_names
from ope_jax.logs.offered import Offer, combine, logging_policy, uniform_policy
from ope_jax.logs.ordering import Count, Grouped, group
from ope_jax.logs.plan import Plan
from ope_jax.logs.rows import Rows, size, take
from ope_jax.logs.survey import logits_to_logp
from ope_jax.logs.values import Text, Values, comparable, spelt_out


@dataclass
class Packer:
    """Packs a log's episodes, all at once or batch after batch, and counts those that are not whole."""

    plan: Plan
    source: Any
    episodes: int = 0
    steps: int = 0
    packed: int = 0
    late: Count = field(default_factory=Count)
    unfinished: Count = field(default_factory=Count)

    def pack(self, rows: Rows) -> Log | None:
        """`rows` hold whole episodes. None if all of them are left out."""
        grouped = group(rows, self.episodes)
        self.episodes += len(grouped.starts)
        self.steps += size(rows)
        if "step" in rows:
            late = grouped.rows["step"][grouped.starts] != self.plan.first_step
            self.late.add(grouped, late, grouped.starts)
            if late.any() and self.plan.options.late != "keep":
                grouped = grouped.keep(~late)
        if not len(grouped.starts):
            return None
        steps, candidates = _with_candidates(self._steps(grouped), grouped, self.plan)
        self.packed += len(grouped.starts)
        return Log(steps, candidates, self.plan.names, self.plan.notes, grouped.ids, self._origin(steps))

    def _origin(self, steps: Steps) -> Origin:
        layout, space = self.plan.layout, self.plan.observations
        features = tuple(layout.parts["observation"].columns) if "observation" in layout.parts else ()
        encoded = features if space.states else feature_names(features, space)
        # A column that holds lists gives several numbers, which have no names.
        named = steps.observations is not None and len(encoded) == steps.observations[0].size
        return Origin(
            os.path.normpath(self.source) if isinstance(self.source, (str, os.PathLike)) else None,
            layout.title("reward"),
            features,
            encoded if named else (),
            space.categories[0] if space.states else (),
            self.plan.actions.labels,
        )

    def close(self, last: Log | None) -> Log:
        """The last batch, with the notes that count over the whole log."""
        notes = []
        if self.late.episodes:
            found = (
                f"{self.late.episodes:,} of {self.episodes:,} episodes start late, after step "
                f"{self.plan.first_step} ({self.late})"
            )
            if self.plan.options.late in (None, "refuse") or not self.packed:
                raise InputError(
                    f"{found}: their first steps are missing. Set late to 'drop' to leave them out, "
                    "or to 'keep' to take them as whole episodes."
                )
            dropped = f"They are left out: {self.late.steps:,} of {self.steps:,} steps."
            kept = "They are counted here as whole episodes, though their first rewards are missing."
            notes.append(f"{found}. {kept if self.plan.options.late == 'keep' else dropped}")
        if self.unfinished.episodes:
            notes.append(
                f"{self.unfinished.episodes:,} of {self.episodes:,} episodes never finish: their last row "
                f"has no end flag ({self.unfinished})."
            )
        assert last is not None  # only late episodes are left out
        return replace(last, notes=(*last.notes, *notes))

    def _steps(self, grouped: Grouped) -> Steps:
        plan, rows = self.plan, grouped.rows
        fields: dict[str, Any] = {}
        if "action" in rows:
            fields["actions"] = encode_actions(
                rows["action"], plan.actions, plan.layout.title("action"), grouped.place
            )
        fields |= _behavior(grouped, fields.get("actions"), plan)
        if "truncated" in rows:
            cut = fields["truncated"] = rows["truncated"][grouped.lasts]
            if "terminated" in rows:
                fields["terminated"] = rows["terminated"][grouped.lasts]
            else:
                fields["terminated"] = ~cut & ("episode" in rows or "step" in rows)
            self.unfinished.add(grouped, ~fields["terminated"] & ~cut, grouped.lasts)
        if "observation/0" in rows:
            fields["observations"], _ = encode_observations(rows, "observation", plan.observations)
        if "next_observation/0" in rows:
            final, empty = encode_observations(
                take(rows, grouped.lasts), "next_observation", plan.observations
            )
            fields["final_observations"] = _checked_final(final, empty, fields, grouped, plan)
        if "row_weight" in rows:
            fields["weights"] = _per_episode(grouped, "row_weight", plan)
        if "cluster" in rows:
            fields["clusters"] = _cluster_ids(_per_episode(grouped, "cluster", plan))
        numbers = self.packed + np.arange(len(grouped.starts))
        return Steps(rewards=rows["reward"], lengths=grouped.lengths, numbers=numbers, **fields)


def _checked_final(
    final: np.ndarray, empty: np.ndarray, fields: dict[str, Any], grouped: Grouped, plan: Plan
) -> np.ndarray:
    title = plan.layout.title("next_observation")
    if final.shape[1:] != fields["observations"].shape[1:]:
        raise InputError(f"{title} has shape {final.shape[1:]}, unlike {plan.layout.title('observation')}.")
    needed = empty & ~fields.get("terminated", np.True_)
    rule = "an episode that has not terminated needs it. To go without, set next_observation to none"
    require(
        ~needed, np.broadcast_to("empty", len(final)), title, lambda i: grouped.place(grouped.lasts[i]), rule
    )
    return final


def _offer(grouped: Grouped, roles: list[str], actions: np.ndarray | None, plan: Plan) -> Offer:
    """A policy from its `prob`, `logp` and `probs` parts, which must agree."""
    prob, logp, probs = map(grouped.rows.get, roles)
    if probs is None:
        return Offer(prob, logp)
    offer = Offer(prob, logp, by_action(probs, roles[2], plan.layout, plan.actions))
    if prob is not None or logp is not None:
        role = roles[0] if logp is None else roles[1]
        given = grouped.rows[role]
        agree = np.abs((given if logp is None else np.exp(given)) - offer.chosen(actions)) <= SUM_TOLERANCE
        rule = f"it contradicts the logged action's entry in {plan.layout.title(roles[2])}"
        require(agree, given, plan.layout.title(role), grouped.place, rule)
    return offer


def _behavior(grouped: Grouped, actions: Any, plan: Plan) -> dict[str, np.ndarray | None]:
    rows = grouped.rows
    fields: dict[str, np.ndarray | None] = {}
    if "action_mask" in rows:
        mask = fields["action_mask"] = by_action(
            rows["action_mask"], "action_mask", plan.layout, plan.actions
        )
        rule = f"{plan.layout.title('action_mask')} says that this action was not available"
        require(Offer(probs=mask).chosen(actions), actions, plan.layout.title("action"), grouped.place, rule)
    if not plan.propensities:
        return fields
    offer = _offer(grouped, ["behavior_prob", "behavior_logp", "behavior_probs"], actions, plan)
    if plan.logits and offer.probs is None:
        every, chosen = logits_to_logp(rows["behavior_logits"], actions)
        unlogged = offer.prob is None and offer.logp is None
        offer = replace(offer, probs=np.exp(every), logp=chosen if unlogged else offer.logp)
    return fields | {
        "behavior_logp": offer.write_logp(actions, np.empty(size(rows))),
        "behavior_probs": offer.probs,
    }


def _with_candidates(steps: Steps, grouped: Grouped, plan: Plan) -> tuple[Steps, Any]:
    offers = [
        _offer(grouped, [f"{form}:{name}" for form in ("prob", "logp", "probs")], steps.actions, plan)
        for name in plan.layout.candidates
    ]
    listed = any(offer.probs is not None for offer in offers)
    for baseline in plan.options.baselines:
        if baseline == "uniform":
            offers.append(uniform_policy(steps, plan.actions, plan.options.action_range, listed))
            continue
        if steps.behavior_logp is None:
            if len(plan.names) > 1:
                raise InputError(
                    "Without logged probabilities the logging baseline can only be evaluated alone. "
                    "Leave it out: every report gives the logged value."
                )
            # Its ratio to itself is 1, whatever the probabilities were.
            steps = replace(steps, behavior_logp=np.zeros(len(steps.rewards)))
        offers.append(logging_policy(steps))
    return steps, combine(offers, steps.actions, len(steps.rewards))


def _per_episode(grouped: Grouped, role: str, plan: Plan) -> Values:
    column = grouped.rows[role]
    same = comparable(column) == np.repeat(comparable(column)[grouped.starts], grouped.lengths)
    if not same.all():
        rule = f"it must be the same throughout an episode. If it is something else, set {role} to none"
        require(same, spelt_out(column), plan.layout.title(role), grouped.place, rule)
    return column[grouped.starts]


def _cluster_ids(clusters: Values) -> np.ndarray:
    """int64 ids that depend on the label alone, so that batches agree without a table of all labels."""
    if not isinstance(clusters, Text):
        return clusters

    def number(text: str) -> int:
        if text.isdecimal() and len(text) < 20 and str(int(text)) == text and int(text) < 2**63:
            return int(text)
        return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()) >> 1

    return np.fromiter(map(number, clusters.labels), np.int64, len(clusters.labels))[clusters.codes]
