"""Everything that is decided once for a whole log, and the notes that say so."""

from collections.abc import Iterator
from dataclasses import dataclass

from ope_jax.core.errors import InputError
from ope_jax.logs.formats.table import is_rllib, key, listing
from ope_jax.logs.options import Options
from ope_jax.logs.schema.actions import ActionSpace, find_actions, look_alikes
from ope_jax.logs.schema.layout import Layout
from ope_jax.logs.schema.names import ENDS, how_to_map
from ope_jax.logs.schema.observations import ObservationSpace, find_observations
from ope_jax.logs.schema.period import Period
from ope_jax.logs.schema.profile import Profile
from ope_jax.logs.schema.seams import Seams


@dataclass(frozen=True)
class Schema:
    layout: Layout
    options: Options
    actions: ActionSpace
    observations: ObservationSpace
    propensities: bool  # logged, and no placeholder
    logits: bool  # the logging policy's logits can be believed
    first_step: int
    seams: Seams
    notes: tuple[str, ...]
    rows: int
    times: tuple[float, float]  # the earliest and the latest, if they are finite
    period: Period | None

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.layout.candidates, *self.options.baselines)


def make_schema(
    profile: Profile, layout: Layout, options: Options, notes: tuple[str, ...], period: Period | None
) -> Schema:
    parts = layout.parts
    profile.seams.check(layout)
    actions = find_actions(profile, layout, options)
    if actions.discrete and profile.above_one:
        raise InputError(profile.above_one)
    # RLlib's column may hold Q-values, so it is believed only where it gives the logged probabilities.
    checked = (
        parts.keys() & {"behavior_prob", "behavior_logp"}
        or "behavior_logits" in layout.named
        or not is_rllib(layout.columns)
    )
    logits = (
        "behavior_logits" in parts
        and bool(checked)
        and profile.logits_fit
        and actions.discrete
        and not actions.labels
    )
    placeholder = profile.certain == profile.rows and not actions.discrete
    logged = logits or any(role in parts for role in ("behavior_prob", "behavior_logp", "behavior_probs"))
    declined, pooled = "behavior_prob" in layout.declined, "logger" in parts
    if not (logged or pooled) and not ("action" in parts and (declined or "observation" in parts)):
        raise InputError(
            "There is no column 'behavior_prob' or 'behavior_logp' with the logging policy's probabilities. "
            f"Name it with {how_to_map('behavior_prob', 'NAME')}. If they were not logged, they can be "
            "estimated from an action column and the observation columns that the policy acted on: name "
            "those, or set behavior_prob to none if it acted on nothing."
        )
    if repeated := set(layout.candidates) & set(options.baselines):
        raise InputError(f"The log already has a candidate named {repeated.pop()!r}.")
    # RLlib counts from 0, so there a first step of 1 is a late start.
    from_zero = (
        "step" in parts and key(layout.title("step")) == "t" and key(parts["reward"].columns[0]) == "rewards"
    )
    first_step = int(min(profile.first_step, 0 if from_zero else 1))
    observations = find_observations(profile, layout)
    found = [*_layout_notes(layout), *_propensity_notes(profile, layout, actions, logged or pooled, logits)]
    if seams := profile.seams.broken * bool(parts.keys() & ENDS):
        found.append(
            f"At {seams:,} rows with no end flag, such as row {profile.seams.jumped[0]:,}, the next observation is not "
            "the next row's. Each is taken to end an episode at its time limit."
        )
    if is_rllib(layout.columns) and not actions.discrete:
        found.append(
            "By default RLlib logs continuous actions normalised, so that the task's range is [-1, 1], and before "
            "clipping. Candidates must give theirs in the same units."
        )
    found += _label_notes(layout, options, actions, observations)
    found += _candidate_notes(profile, layout, actions)
    return Schema(
        layout,
        options,
        actions,
        observations,
        logged and not placeholder,
        logits,
        first_step,
        profile.seams,
        (*notes, *found),
        profile.rows,
        profile.times,
        period,
    )


def _layout_notes(layout: Layout) -> Iterator[str]:
    parts = layout.parts
    if "episode" not in parts:
        if "step" in parts:
            yield "There is no episode column, so an episode starts wherever the step does not go up."
        elif any(role in parts for role in ENDS):
            yield "There is no episode column, so rows are taken in order and an end flag closes an episode."
        else:
            yield "There is no episode or step column, so each row is a decision by itself."
    elif "step" not in parts and "time" not in parts:
        yield "There is no step column, so each episode's rows are taken in the order in which they come."
    if unused := _unused(layout):
        yield f"Columns not used: {listing(unused)}."


def _unused(layout: Layout) -> list[str]:
    return [name for name in layout.unused if not key(name).startswith(("unnamed:", "_index_level"))]


def _candidate_notes(profile: Profile, layout: Layout, actions: ActionSpace) -> Iterator[str]:
    forms = {role.partition(":")[2] for role in layout.parts if role.startswith(("probs:", "choice:"))}
    if forms and len(forms) < len(layout.candidates):
        yield "Only some candidates tell of every action, so all are scored on the logged action alone, with no Q."
    crisp = [role for role in layout.parts if role.startswith("prob:") and role not in profile.fractions]
    if crisp and actions.discrete and (actions.count or len(actions.logged)) <= 2:
        yield (
            f"Only 0 and 1 are in {listing(map(layout.title, crisp))}. That is read as the probability of the logged "
            "action: 1 where the candidate would have done the same. If it says which action to take, the estimate is "
            f"wrong: name the column choice_{crisp[0][5:]}."
        )
    if "logger" in layout.parts:
        yield f"The loggers in {layout.title('logger')} are pooled, as if each episode had been dealt to one at random."


def _propensity_notes(
    profile: Profile, layout: Layout, actions: ActionSpace, logged: bool, logits: bool
) -> Iterator[str]:
    if not logged:
        used = (
            listing(layout.parts["observation"].columns, 20) if "observation" in layout.parts else "nothing"
        )
        rest = f" Left out: {listing(_unused(layout), 20)}. Name all that the logger saw as the observation."
        yield f"The logging policy's probabilities are not in the log, so they are estimated from {used}." + (
            rest * bool(_unused(layout))
        )
    elif profile.certain == profile.rows and not actions.discrete:
        yield (
            f"The propensity is 1.0 on all {profile.rows:,} rows, with continuous actions: a placeholder. "
            "It is taken as not logged."
        )
    elif profile.certain == profile.rows:
        yield (
            f"The propensity is 1.0 on all {profile.rows:,} rows: the logging policy never explored, or this "
            "is a placeholder. For a placeholder, set behavior_prob to none and it is estimated."
        )
    if "behavior_logits" in layout.parts and actions.discrete and not logits:
        yield f"{layout.title('behavior_logits')} is not used: as logits it contradicts the propensities."


def _label_notes(
    layout: Layout, options: Options, actions: ActionSpace, observations: ObservationSpace
) -> Iterator[str]:
    if "uniform" in options.baselines and actions.discrete and not (options.actions or layout.distributions):
        count = len(actions.labels or actions.logged)
        if count and "behavior_logits" not in layout.parts:
            yield f"The uniform policy is over the {count:,} logged actions; set actions if there are more."
    for each in observations.columns:
        if alike := look_alikes(each.categories):
            yield f"{each.name} has labels that look alike but are taken as different: {alike}."
        if each.rare:
            yield f"{each.name} has {each.rare:,} categories beyond its commonest, which models take as one."
    if filled := [each.name for each in observations.columns if each.fill is not None]:
        yield f"Empty cells in {listing(filled)} are given their column's mean, and a feature that flags them."
