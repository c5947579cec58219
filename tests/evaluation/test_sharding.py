"""Several devices, and two processes on loopback, against the whole log in float64."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("processes", [1, 2])
def test_sharded_runs_equal_the_whole(processes):
    if processes > 1 and not socket.gethostbyname(socket.gethostname()).startswith("127."):
        pytest.skip("the processes would listen on this host's name, which is not a loopback address")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "tests.evaluation.sharded_worker"]
    workers = [
        subprocess.Popen(
            [*command, *map(str, (i, processes, port))],
            cwd=Path(__file__).parents[2],
            stderr=subprocess.PIPE,
            text=True,
        )
        for i in range(processes)
    ]
    try:
        for worker in workers:
            errors = worker.communicate(timeout=280)[1]
            assert worker.returncode == 0, errors[-3000:]
    finally:
        for worker in workers:
            worker.kill()
