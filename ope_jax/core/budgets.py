"""How much is held, or worked on, at once. A cell is one number.

These set speed and memory, and the size from which a random sample stands in for the log. Limits on input stand
beside the check that refuses it.
"""

from typing import Any, NamedTuple

import jax
import numpy as np


class DeviceBudget(NamedTuple):
    """A CPU is fastest on pieces that stay in cache; an accelerator wants few, large launches."""

    group_cells: int  # of the candidates that go through the kernel together
    call_cells: int  # of the candidates in one call, which share the work on the log itself
    tile_cells: int  # of one candidate; on a CPU, scratch past 32 MB is mapped afresh on each call
    block_steps: int  # that a network is run on at once
    block_cells: int  # in and out of the networks at once
    network_steps: int  # steps x networks that are run together
    scored_cells: int  # candidates x steps scored at once
    resident: bool  # arrays on it stay there, since copies to and from the host are slow


CPU = DeviceBudget(2**18, 2**21, 1_150_000, 2**11, 2**22, 1, 2**23, resident=False)
ACCELERATOR = DeviceBudget(2**26, 2**26, 2**24, 2**16, 2**27, 2**21, 2**26, resident=True)


def device() -> DeviceBudget:
    return CPU if jax.default_backend() == "cpu" else ACCELERATOR


def at_hand(x: Any) -> Any:
    """A NumPy array, unless `x` is on an accelerator."""
    return x if device().resident and isinstance(x, jax.Array) else np.asarray(x)


# NumPy finishes a small job before XLA would have compiled it, as long as its intermediates stay in cache.
COMPILE_CELLS = 2**22  # candidates x padded steps, in episodes of about one length
COMPILE_COMMAND_CELLS = 2**26  # a command runs once, so compiling pays later
NUMPY_OVERHEAD_CELLS = 2**12  # what Python adds, for each candidate and tile
NUMPY_TILE_CELLS, NUMPY_CALL_CELLS = 2**17, 2**18
CACHED_CELLS = 2**15  # that NumPy works on at once, in a long chain of operations

# Scoring
DOUBLE_CELLS = 2**22  # more scores than this are held in the device's precision, to halve their memory
KEPT_SCORE_BYTES = 2**29  # between passes; the rest are worked out again
CANDIDATE_BYTES = 2**15  # of which each candidate's sums take about so much

# Reducing
LONG_LOG_EPISODES, LONG_LOG_CELLS = 2**17, 2**22  # past either, `estimate` on a CPU takes a log in blocks
TILE_EPISODE_CELLS = 2**22  # candidates x episodes in a tile
KEPT_EPISODE_CELLS = 2**24  # candidates x episodes whose own weights are kept
RESAMPLE_TILE_CELLS = 2**24  # resamples x episodes in a tile
RESAMPLE_PASS_CELLS = 2**22  # resamples x candidates x steps in a pass

# Fitting
FITTING_THREADS = 4
SAMPLE_STEPS, SAMPLE_BYTES = 2**21, 2**28  # of a stream, to fit on
FIT_CELLS = 2**26  # held for one fit
GRAM_CELLS = 2**24  # folds x actions x features squared, for ridge regression
ROUND_CELLS = 2**23  # in a round of training
TABLE_BLOCK_CELLS, KEPT_TABLE_CELLS = (
    2**19,
    2**25,
)  # of a table's solution: worked on, and kept between batches

# Checking propensities, on a sample
GAP_STEPS, GAP_CELLS = 2**14, 2**21
GROUP_SEARCH_CELLS = 2**23
BALANCE_CELLS = 2**24
