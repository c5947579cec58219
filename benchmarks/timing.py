"""What every benchmark shares: timing in bursts, peak memory, and a table to print."""

import os
import platform
import resource
import subprocess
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
    return _megabytes(resource.getrusage(resource.RUSAGE_SELF))


def _megabytes(usage):
    return usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def header(*columns):
    """Print the machine, then the head of a Markdown table."""
    print(f"\njax {jax.__version__}, Python {platform.python_version()}, {jax.devices()[0].device_kind}\n")
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells):
    print("| " + " | ".join(_cell(c) for c in cells) + " |", flush=True)


def run_process(*command):
    """Seconds, peak megabytes and output of a fresh Python process with these arguments."""
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, *map(str, command)], stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return time.perf_counter() - start, _megabytes(usage), output


def _cell(value):
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
