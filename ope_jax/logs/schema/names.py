"""The standard column names, those of other libraries, and the ways that they are mistyped."""

import re
from collections.abc import Collection, Sequence
from difflib import SequenceMatcher

from ope_jax.core.errors import InputError
from ope_jax.logs.formats.table import key, listing

GROUPS = ("action", "observation", "next_observation")  # these may span several columns
PER_ACTION = ("behavior_probs", "action_mask")
PROPENSITIES = ("behavior_prob", "behavior_logp", "behavior_probs", "behavior_logits")
ENDS = ("terminated", "truncated", "done")
IDS = ("episode", "cluster")  # and so may these
ASKED = ("segment", "logger")  # only the options `by` and `pool` give these a column
ROLES = (
    "episode",
    "step",
    "time",
    "reward",
    *PROPENSITIES,
    "action_mask",
    *GROUPS,
    *ENDS,
    "row_weight",
    "cluster",
    *ASKED,
)

_STATES = ("observation", "obs", "state")
_STANDARD = {role: [role] for role in ROLES if role not in ASKED} | {
    "action": ["action", "action_[0123456789]*"],
    "observation": [f"{name} {name}_*" for name in _STATES],
    "next_observation": [f"next_{name} next_{name}_*" for name in _STATES],
}
# RLlib, Minari, D4RL and d3rlpy name their columns in the plural.
_PLURAL = {
    "episode": ["eps_id"],
    "step": ["t"],
    "action": ["actions"],
    "reward": ["rewards"],
    "behavior_prob": ["action_prob"],
    "behavior_logp": ["action_logp", "infos.action_log_probs"],
    "behavior_logits": ["action_dist_inputs"],
    "observation": ["observations"],
    "next_observation": ["next_observations", "new_obs"],
    "terminated": ["terminateds", "terminations", "terminals"],
    "truncated": ["truncateds", "truncations", "timeouts"],
    "done": ["dones", "episode_terminals"],
}
_LOOKS_LIKE = {
    "episode": r"(episode|eps?|mdp|traj|trajectory|rollout)_?(id|idx|index|no|num|number)|trajectory",
    "step": r"t|time_?step|sequence_number|step_?(id|idx|index|no|num|number)",
    "action": r"action_?(id|idx|index|taken)",
    "behavior_prob": r".*(propens|pscore|behaviou?r.*p|logging_?p|log_?p(rob.*)?$|prob(s|abilit.*)?$).*|mu|p",
    "terminated": r"(is_)?terminal",
    "truncated": r"time_?out",
    "done": r"is_(done|last)",
    "row_weight": r"(sample|sampling|episode)_weights?",
    "cluster": r"cluster_?id",
}


def default_patterns(columns: Sequence[str]) -> dict[str, list[str]]:
    """For each role, the families of patterns to try in turn."""
    keys = set(map(key, columns))
    if "reward" in keys or "rewards" not in keys or not any(re.match(r"actions(\.|$)", k) for k in keys):
        return _STANDARD
    return {role: _PLURAL.get(role, []) + patterns for role, patterns in _STANDARD.items()}


def how_to_map(role: str, column: str) -> str:
    return f"columns={{{role!r}: {column!r}}}, or --column {role}={column}"


def check_near_misses(settled: Collection[str], unused: Sequence[str], columns: Sequence[str]) -> None:
    """Refuse to go without a column when another looks like it: the answer would change without a word."""
    for role in ("reward", "behavior_logp", *_LOOKS_LIKE):
        rivals = PROPENSITIES if role in PROPENSITIES else ("step", "time") if role == "step" else (role,)
        if any(rival in settled for rival in rivals) or (role == "done" and "terminated" in settled):
            continue
        # Gymnasium's toy tasks put the chance of the transition there.
        suspects = [column for column in unused if _resembles(key(column), role) and column != "infos.prob"]
        if role == "behavior_prob":
            suspects += [c for c in columns if re.fullmatch(r"(probs?|logp)_(behaviou?r|logg\w+|mu)", key(c))]
        if suspects:
            meant = (
                "behavior_logp" if role in PROPENSITIES and re.search("log_?p", key(suspects[0])) else role
            )
            otherwise = "" if role == "reward" else f"; if it is something else, set {meant} to none"
            raise InputError(
                f"There is no column {meant!r}, but there is {suspects[0]!r}. "
                f"To use it, say {how_to_map(meant, suspects[0])}{otherwise}."
            )
    if "reward" not in settled:
        raise InputError(
            f"There is no column 'reward' among {listing(columns, 20)}. "
            f"Name it with {how_to_map('reward', 'NAME')}."
        )


def _resembles(name: str, role: str) -> bool:
    if role == "behavior_logp" and "log" not in name:
        return False
    if re.fullmatch(_LOOKS_LIKE.get(role, role), name) or sorted(name) == sorted(role):
        return name != "node"
    return name[:1] == role[:1] and SequenceMatcher(None, name, role).ratio() >= 0.8
