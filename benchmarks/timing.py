"""What every benchmark shares: timing in bursts, peak memory, and a table to print."""

import platform
import resource
import subprocess
import sys
import time

import jax

MAXRSS_MEGABYTE = 2**20 if sys.platform == "darwin" else 2**10
# The system counts a parent's memory into a child's peak, so children are started from a small launcher.
LAUNCHER = """
import os, subprocess, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:]).pid, 0)
print(time.perf_counter() - start, usage.ru_maxrss)
sys.exit(bool(status))
"""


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
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / MAXRSS_MEGABYTE


def header(*columns):
    """Print the machine, then the head of a Markdown table."""
    print(f"\njax {jax.__version__}, Python {platform.python_version()}, {jax.devices()[0].device_kind}\n")
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells):
    print("| " + " | ".join(_cell(c) for c in cells) + " |", flush=True)


def run_process(*command):
    """Seconds, peak megabytes and output of a fresh Python process with these arguments."""
    launch = [sys.executable, "-c", LAUNCHER, sys.executable, *map(str, command)]
    *output, measures = subprocess.check_output(launch, text=True).splitlines()
    seconds, peak = map(float, measures.split())
    return seconds, peak / MAXRSS_MEGABYTE, "\n".join(output)


def _cell(value):
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
