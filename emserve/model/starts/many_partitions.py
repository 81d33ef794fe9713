"""Guesses at which rows belong together, as in partitions.py, for many small data sets at once."""

import numpy as np

from emserve.numerics import linalg
from emserve.numerics.arrays import Array, draw

LLOYD_ROUNDS = 3
PROBES = 16  # rows, among which a dense spot is sought
AROUND_SEED = 0.3  # of the splits
NEIGHBOURHOOD_SHARES = 0.08, 0.5  # of a component's rows, if all were as large


class ManyPoints:
    def __init__(self, values: Array, weights: Array) -> None:
        """`values` [G, d, n] are padded with rows of weight 0."""
        self._weights = weights.astype(np.float32)
        self._n_rows = np.count_nonzero(weights, axis=1)[:, None]
        self._n_features = values.shape[1]
        shares = (weights / weights.sum(axis=1, keepdims=True))[:, None]
        centred = values - np.vecdot(values, shares)[..., None]
        plain = centred / np.sqrt(np.vecdot(centred * shares, centred)[..., None] + 1e-300)
        correlations = (plain * shares) @ plain.mT + 1e-9 * np.eye(values.shape[1])
        self._plain = _lifted(plain)
        self._whitened = _lifted(linalg.whitening(correlations)[0] @ plain)

    def partitions(self, k: int, number: int, rng: np.random.Generator) -> Array:
        """[G, K, n] for the start of this number. Two are by k-means, and the rest from neighbourhoods."""
        weights = self._weights
        if k == 1:
            return np.ones((len(weights), 1, weights.shape[1]))
        points = self._whitened if number else self._plain
        distances = _from_seeds(points, weights, k, rng, is_spread=number < 2 or number % 2 == 0)
        if number < 2:
            for _ in range(LLOYD_ROUNDS):
                totals = (_nearest(distances) * weights[:, None]) @ points.mT
                centres = totals[..., :-2] / (totals[..., -2:-1] + 1e-30)
                distances = _distances(points, centres)
            return _nearest(distances)
        least, most = np.log(NEIGHBOURHOOD_SHARES)
        shares = np.exp(rng.uniform(least, most, (len(weights), k)))
        sizes = np.maximum(self._n_rows / k * shares, 2 * self._n_features + 2)
        return self._nearest_rows(distances, sizes, rng)

    def split_and_merge(self, posterior: Array, rng: np.random.Generator) -> Array:
        """From a posterior [G, K, n]: the others share one class's rows, and it takes a part of one of them."""
        n_sets = len(posterior)
        sets = np.arange(n_sets)
        guess, freed = _without_a_class(posterior, rng)
        split = draw(np.vecdot(guess, self._weights[:, None]), rng)
        members = guess[sets, split]
        # Two of its rows are the seeds of its parts, or else one part is the rows around a seed.
        distances = _from_seeds(self._plain, members * self._weights, 2, rng, is_spread=True)
        around = np.vecdot(distances[:, 0], members * self._weights) / np.vecdot(members, self._weights)
        limits = np.where(rng.random((n_sets, 1)) < AROUND_SEED, around[:, None] / 3, distances[:, 1])
        guess[sets, freed] = members * (distances[:, 0] < limits)
        guess[sets, split] -= guess[sets, freed]
        return guess

    def spot(self, k: int, rng: np.random.Generator, favours_far: bool) -> Array:
        """[G, 1, n] the rows around a random one: from the fewest that make a class to a quarter of an average one."""
        weights = self._weights
        odds = weights * self._whitened[:, -1] if favours_far else weights
        distances = _from_seeds(self._whitened, odds, 1, rng, is_spread=False)
        fewest = self._n_features + 2
        most = np.maximum(self._n_rows / (4 * k), fewest)
        return self._nearest_rows(distances, fewest * (most / fewest) ** rng.random(most.shape) - 1, rng)

    def dense_spot(self, rng: np.random.Generator) -> Array:
        """[G, 1, n] the tightest of the neighbourhoods of several random rows."""
        distances = _from_seeds(self._whitened, self._weights, PROBES, rng, is_spread=False)
        np.copyto(distances, np.inf, where=self._weights[:, None] == 0)
        size = min(2 * self._n_features + 6, int(self._n_rows.min()) - 1)
        tightest = np.partition(distances, size)[..., size].argmin(axis=1)
        distances = distances[np.arange(len(distances)), tightest, None]
        return self._nearest_rows(distances, np.full_like(self._n_rows, size), rng)

    def random_rows(self, rng: np.random.Generator) -> Array:
        """[G, 1, n] just enough to span the features, so that a class begins long and thin."""
        order = rng.random(self._weights[:, None].shape, np.float32)
        return self._nearest_rows(order, np.full_like(self._n_rows, self._n_features), rng)

    def _nearest_rows(self, distances: Array, sizes: Array, rng: np.random.Generator) -> Array:
        """[G, K, n] each seed and its `sizes` [G, K] nearest rows, up to half of all. Overwrites `distances`."""
        sizes = np.minimum(sizes, self._n_rows // 2).astype(int)
        # Among many equal rows, two neighbourhoods would be one, and EM never parts classes that begin alike.
        distances += 1e-4 * rng.random(distances.shape[1:], np.float32)
        np.copyto(distances, np.inf, where=self._weights[:, None] == 0)
        return np.asarray(distances <= np.take_along_axis(np.sort(distances), sizes[..., None], axis=-1))


def with_new_class(posterior: Array, rows: Array, rng: np.random.Generator) -> Array:
    """From a posterior [G, K, n]: the others share one class's rows, and it takes these `rows` [G, 1, n]."""
    guess, freed = _without_a_class(posterior, rng)
    guess *= ~rows
    guess[np.arange(len(guess)), freed] = rows[:, 0]
    return guess


def _without_a_class(posterior: Array, rng: np.random.Generator) -> tuple[Array, Array]:
    """The posterior [G, K, n] if a random class had no rows, and that class [G]."""
    freed = rng.integers(posterior.shape[1], size=len(posterior))
    guess = posterior + 1e-300
    guess[np.arange(len(guess)), freed] = 0
    return guess / guess.sum(axis=1, keepdims=True) * posterior.sum(axis=1, keepdims=True), freed


def _lifted(points: Array) -> Array:
    """[G, d + 2, n] x, 1 and |x|², in which a squared distance is linear. Single precision is enough for guesses."""
    points = points.astype(np.float32)
    squares = (points**2).sum(axis=1, keepdims=True)
    return np.concatenate([points, np.ones_like(squares), squares], axis=1)


def _distances(lifted: Array, centres: Array) -> Array:
    """Squared, [G, K, n], from centres [G, K, d]."""
    squares = (centres**2).sum(axis=-1, keepdims=True)
    return np.concatenate([-2 * centres, squares, np.ones_like(squares)], axis=-1) @ lifted


def _nearest(distances: Array) -> Array:
    nearest = distances == distances.min(axis=1, keepdims=True)
    return nearest / nearest.sum(axis=1, keepdims=True, dtype=np.float32)


def _from_seeds(points: Array, weights: Array, k: int, rng: np.random.Generator, is_spread: bool) -> Array:
    """[G, K, n] the distances from K rows. If `is_spread`, they are drawn as by k-means++."""
    sets, cumulative = np.arange(len(points)), weights.cumsum(axis=1)
    distances = np.empty((len(points), k, weights.shape[1]), np.float32)
    for place in range(k):
        if place and is_spread:
            cumulative = (weights * np.maximum(distances[:, :place].min(axis=1), 0)).cumsum(axis=1)
        drawn = rng.random((len(points), 1), np.float32) * cumulative[:, -1:]
        seeds = np.count_nonzero(cumulative[:, :-1] <= drawn, axis=1)
        distances[:, place] = _distances(points, points[sets, :-2, seeds][:, None])[:, 0]
    return distances
