"""What a report says of unfinished episodes, and of a log that contradicts itself."""

from ope_jax.evaluation.census import Census

MOVING = (
    "With last, the window moves, so anytime does not cover the next look at it. Fix its start with since."
)


def end_notes(census: Census, continuing: bool) -> list[str]:
    """On the episodes that the logger cut short."""
    how = "the Q-model values what would have followed"
    if not continuing:
        how = (
            "they count as far as they go, and episodes that ran on stand in for the rest, "
            "which assumes that the logger stopped regardless of what was happening"
        )
    notes = [f"{census.unfinished:,} of {census.episodes:,} episodes are unfinished: {how}."] * bool(
        census.unfinished
    )
    early = (census.endings.stopped - census.endings.unfinished)[:-1].sum() / census.endings.weight.sum()
    if early and not continuing:
        notes.append(
            f"{100 * early:.3g}% of episodes are truncated before step {census.longest:,}, which others reach. A time "
            f"limit has one length, so they are taken as unfinished: {how}. If they were over, mark them terminated."
        )
    return notes


def contradiction_notes(census: Census) -> list[str]:
    if not census.impossible:
        return []
    more = f" and at {census.impossible - 1:,} more steps" if census.impossible > 1 else ""
    return [
        f"The log contradicts itself at {census.first_impossible}{more}: the logged action has behaviour "
        "probability 0. The ratio there is 0 for candidates that never take it; the others are unsupported."
    ]
