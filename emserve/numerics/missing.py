"""Rows that lack the same cells share their matrices."""

import numpy as np

from emserve.numerics.arrays import Array


def find_patterns(seen: Array) -> tuple[Array, Array]:
    """The distinct rows of a mask [n, d], and which of them each row is."""
    packed = np.ascontiguousarray(np.packbits(seen, axis=1))
    keys = packed.view(f"V{packed.shape[1]}")[:, 0]
    _, firsts, numbers = np.unique(keys, return_index=True, return_inverse=True)
    return seen[firsts], numbers


def expected_patterns(seen: Array, n_rows: int) -> float:
    """Among n rows like these. A further row is new about as often as a row here is unique (Good–Turing)."""
    counts = np.bincount(find_patterns(seen)[1])
    return min(len(counts) + max(n_rows - len(seen), 0) * np.count_nonzero(counts == 1) / len(seen), n_rows)
