"""Data on which the search's rules matter. The tests and the benchmark of the rules share it."""

import numpy as np


def grid(side, rows, apart=20.0):
    """Round clusters on a square grid. The criterion is flat until nearly all have a component."""
    centres = apart * np.array([*np.ndindex(side, side)])
    return np.random.default_rng(0).normal(size=(rows * len(centres), 2)) + centres.repeat(rows, axis=0)


def heavy_tails(seed):
    """So few rows that many candidates collapse."""
    rng = np.random.default_rng(seed)
    return (rng.standard_t(2, size=(40, 5)) @ rng.normal(size=(5, 5))).round(1)


def stripes(seed=0):
    """Four long, thin, parallel clusters. A fit with too many components finds them more easily."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(4, size=600)
    return np.c_[rng.normal(size=600) * 20, labels + rng.normal(size=600) * 0.08] @ [[0.8, 0.6], [-0.6, 0.8]]


def spread(width, n, d=8, k=8, seed=0):
    """Equal clusters with centres from N(0, width² / 4), and deviations of 0.7 to 1.3 along the axes."""
    rng = np.random.default_rng(seed)
    centres = rng.normal(size=(k, d)) * width / 2
    labels = rng.integers(k, size=n)
    return centres[labels] + rng.normal(size=(n, d)) * rng.uniform(0.7, 1.3, size=(k, d))[labels]


def rare_groups(n, n_rare, shifts=(45,)):
    """Two large groups in the second column, and a rare one at each shift."""
    rng = np.random.default_rng(0)
    counts = [n // 2 - n_rare * len(shifts), n // 2, *[n_rare] * len(shifts)]
    x = rng.normal(size=n)
    return np.column_stack([x, rng.permutation(np.repeat([0, 8, *shifts], counts)) + rng.normal(size=n)])


def dense_spot(n=1000):
    """A fiftieth of the rows lie tightly together, inside a cloud."""
    rng = np.random.default_rng(n)
    x = rng.normal(size=(n, 2)) * 10
    x[: n // 50] = [4, -6] + rng.normal(size=(n // 50, 2)) * 0.1
    return x


def spot_among_clusters():
    x = grid(3, 300, apart=8)
    x[::70] = [8.8, 7.4] + 0.03 * np.random.default_rng(0).normal(size=x[::70].shape)
    return x


def off_the_line(n, n_rare):
    """Two groups along a diagonal, and a rare one beside it that is extreme in neither column."""
    rng = np.random.default_rng(0)
    along = rng.normal(size=n) + 8 * rng.integers(2, size=n)
    along[:n_rare] = 4 + rng.normal(size=n_rare)
    across = 0.1 * rng.normal(size=n) + 2 * (np.arange(n) < n_rare)
    return rng.permutation(np.column_stack([along + across, along - across]))
