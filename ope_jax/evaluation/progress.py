"""A progress bar for a pass over the log."""

import sys
from collections.abc import Iterable, Iterator
from typing import TypeVar

from ope_jax.candidates.batch import Batch

T = TypeVar("T")


def wants_progress(asked: bool | None) -> bool:
    """By default, on a terminal or in a notebook."""
    return sys.stderr.isatty() or "ipykernel" in sys.modules if asked is None else asked


def with_progress(
    batches: Iterable[tuple[Batch, T]], label: str, steps: int | None, shown: bool
) -> Iterator[tuple[Batch, T]]:
    if not shown:
        yield from batches
        return
    from tqdm import tqdm

    with tqdm(total=steps, desc=label, unit=" steps", unit_scale=True, leave=False, delay=0.5) as bar:
        for item in batches:
            yield item
            bar.update(len(item[0].steps.rewards))
