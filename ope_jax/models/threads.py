"""A small network keeps one core busy at most, so several are fitted at once."""

from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager


@contextmanager
def side_by_side(threads: int) -> Iterator[Executor]:
    import scipy.linalg  # noqa: F401 (it loads the BLAS that XLA calls)
    from threadpoolctl import threadpool_limits

    pool = ThreadPoolExecutor(threads)
    try:
        with threadpool_limits(1, "blas"):  # its idle threads would spin
            yield pool
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
