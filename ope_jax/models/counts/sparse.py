"""Sparse tables in NumPy: compact ids, and a stack of sparse matrices that share one pattern."""

import numpy as np

DENSE_FILL = 24  # a dense product wins once about one cell in this many is filled
CHUNK = 1024  # entries gathered at a time, so that they stay in cache


def compact(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct integer `keys` in order, and each key's place among them."""
    if len(keys) and keys.min() >= 0 and keys.max() < 8 * len(keys):  # counting beats sorting
        present = np.bincount(keys) > 0
        return np.flatnonzero(present), (np.cumsum(present) - 1)[keys]
    return np.unique(keys, return_inverse=True)


def find(known: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Each key's place in the sorted `known`, or `len(known)` if it is not there."""
    place = np.searchsorted(known, keys)
    return np.where(known.take(place, mode="clip") == keys, place, len(known))


class Links:
    """F sparse matrices with `values` [F, E] at distinct (`rows`, `columns`); `@` takes [F, columns, K]."""

    def __init__(
        self, rows: np.ndarray, columns: np.ndarray, values: np.ndarray, shape: tuple[int, int]
    ) -> None:
        self.height = shape[0]
        self.dense: np.ndarray | None = None
        self.chunks: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
        if shape[0] * shape[1] <= DENSE_FILL * len(rows):
            self.dense = np.zeros((len(values), *shape))
            self.dense[:, rows, columns] = values
            return
        # Rows with a similar number of entries are padded to one width and multiplied together.
        order = np.argsort(rows, kind="stable")
        sizes = np.bincount(rows, minlength=self.height)
        starts = np.cumsum(sizes) - sizes
        widths = np.where(sizes > 0, 2 ** np.ceil(np.log2(np.maximum(sizes, 1))), 0).astype(int)
        for width in np.unique(widths[widths > 0]):
            alike = np.flatnonzero(widths == width)
            for some in np.array_split(alike, min(len(alike), -(-len(alike) * width // CHUNK))):
                real = np.arange(width) < sizes[some, None]
                entries = order[starts[some, None] + np.arange(width) * real]
                self.chunks.append((some, columns[entries], (values[:, entries] * real)[:, :, None]))

    def __matmul__(self, x: np.ndarray) -> np.ndarray:
        if self.dense is not None:
            return self.dense @ x
        result = np.zeros((len(x), self.height, x.shape[-1]))
        for rows, columns, values in self.chunks:
            picked = x.take(columns, 1)
            result[:, rows] = (values * picked if columns.shape[1] == 1 else values @ picked)[:, :, 0]
        return result
