"""What every benchmark shares: timing in bursts, peak memory, and a table to print."""

import platform
import resource
import sys
import time

import jax


def once(call):
    """Seconds for one call, waiting for the device, and its result."""
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    return time.perf_counter() - start, result


def best(call, repeats=5):
    """The first call's seconds (with compilation), and the best of the burst that follows."""
    cold, _ = once(call)
    return cold, min(once(call)[0] for _ in range(repeats))


def peak_megabytes():
    """The most memory that this process has held."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def header(*columns):
    """Print the machine, then the head of a Markdown table."""
    print(f"\njax {jax.__version__}, Python {platform.python_version()}, {jax.devices()[0].device_kind}\n")
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells):
    print("| " + " | ".join(f"{c:.3g}" if isinstance(c, float) else str(c) for c in cells) + " |", flush=True)
