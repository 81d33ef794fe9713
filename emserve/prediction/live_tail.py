"""The tail of a live sequence's `p_value`, which goes on learning from the sequence's own rows.

A short history cannot say how heavy a tail is, and what was once rare may have become usual. So each sequence keeps
the m + 1 largest scores of its n rows so far, the training rows among them. With u their least and S their summed
excess over u, a score x > u has

    p = (m + 1) / (n + 1) × (1 + (x − u) / S)^−m

which is the predictive tail of exponential excesses with an unknown mean. A lower score has at least the share of the
rows so far that were as rare. No row gets a lower p than the training rows alone give it.

High scores come in runs, such as the rows of one incident. While a run lasts all its scores count, so that a lasting
shift falls silent. Once it is over only its peak does, or one long incident would hide every later one of its size.
"""

from math import log, log1p

import numpy as np

from emserve.numerics.arrays import Array
from emserve.prediction.survival import Survival

M = 10
LEAST_EXCESS = 1.0  # for S, where the largest scores tie. Scores are in nats, so S is typically near m
# A score enters the tail as if it had at least this p, or one huge spike would hide all later ones.
LEAST_ENTERING = 1e-7
QUIET_ROWS = 48  # without a high score, that end a run
TIE = 1e-6  # scores this close are equal, whatever the rounding of a replay
# −log p by the training rows, beyond which live rows are counted.
RARITIES = np.array([3, 4.5, 6, 7.5, 9, 12])

# A sequence's tail is one array. Largest scores are in ascending order.
_N_ROWS = 0  # live ones
_COUNTS = slice(1, 1 + len(RARITIES))
_LARGEST = slice(_COUNTS.stop, _COUNTS.stop + M + 1)
_BEFORE_RUN = slice(_LARGEST.stop, _LARGEST.stop + M + 1)  # the largest scores before the latest run
_RUN_PEAK = _BEFORE_RUN.stop
_RUN_END = _RUN_PEAK + 1  # the number of rows before the run's last
_WAITING = slice(_RUN_END + 1, None)  # the latest scores, which have yet to enter


class LiveTail:
    def __init__(self, training: Survival | None, n_rows: float | Array, delay: int = 0) -> None:
        """Without a curve of the training rows' scores, `n_rows` of them are taken to be exponential.

        Sequences that have models of their own may each have another number.
        A score enters `delay` rows late, or one that rises slowly would lift the tail just ahead of itself.
        """
        self._delay = delay
        self._n_training_rows = np.maximum(n_rows if training is None else training.sample_size, M + 1)
        largest = np.log(np.divide.outer(self._n_training_rows + 1, np.arange(M + 1, 0, -1)))
        if training is not None:
            largest = training.largest(M + 1)
        self.start = largest[..., :1].repeat(_WAITING.start + delay, axis=-1)
        self.start[..., : _COUNTS.stop] = self.start[..., _RUN_END] = 0
        self.start[..., _LARGEST] = self.start[..., _BEFORE_RUN] = largest

    @staticmethod
    def is_possible(tails: Array) -> bool:
        counts = tails[:, : _COUNTS.stop]
        are_counts = (counts == np.clip(np.round(counts), 0, 2**53)).all() and (np.diff(counts) <= 0).all()
        return bool(
            are_counts and all((np.diff(tails[:, each]) >= 0).all() for each in (_LARGEST, _BEFORE_RUN))
        )

    def follow(self, scores: Array, log_p: Array, lengths: Array, tails: Array | None) -> tuple[Array, Array]:
        """The rows' log p, given `log_p` by the training rows, and each sequence's tail after its rows.

        `tails` are those before the rows, NaN for a new sequence. Only finite scores are learnt from.
        """
        tails = np.full((len(lengths), 1), np.nan) if tails is None else tails
        tails = np.where(np.isnan(tails), self.start, tails)
        scored = np.flatnonzero(np.isfinite(scores) & np.isfinite(log_p))
        sequence = np.arange(len(lengths)).repeat(lengths)[scored]
        found = log_p.copy()
        found[scored] = np.maximum(log_p[scored], self._learn(scores[scored], log_p[scored], sequence, tails))
        return found, tails

    def _learn(self, scores: Array, log_p: Array, sequence: Array, tails: Array) -> Array:
        """[n] log p by the rows so far. Brings `tails` up to date."""
        n_live = _count(np.ones(len(scores), dtype=bool), sequence, tails[:, _N_ROWS])
        n_rows = np.broadcast_to(self._n_training_rows, len(tails))[sequence] + n_live
        n_as_rare = np.full(len(scores), M + 1.0)
        for rarity, counts in zip(RARITIES, tails[:, _COUNTS].T, strict=True):
            if (is_rare := log_p <= -rarity).any():
                # Twice the expected count is allowed for, so that chance leaves the training rows' p as it is.
                unexpected = _count(is_rare, sequence, counts) - 2 * n_live * np.exp(-rarity)
                n_as_rare[is_rare] = np.maximum(unexpected[is_rare], M + 1)
        live = np.log(n_as_rare / (n_rows + 1))

        entering = self._delayed(scores, sequence, tails[:, _WAITING])
        high = np.flatnonzero(np.maximum(scores, entering) > tails[sequence, _BEFORE_RUN.start])
        for rows in np.split(high, np.flatnonzero(np.diff(sequence[high])) + 1) if len(high) else ():
            tail = tails[sequence[rows[0]]]
            live[rows] = _climb(scores[rows], entering[rows], n_rows[rows], live[rows], tail)
        return live

    def _delayed(self, scores: Array, sequence: Array, waiting: Array) -> Array:
        """[n] the score that enters after each row. Brings the scores `waiting` [sequences, delay] up to date."""
        if not (delay := self._delay):
            return scores
        lengths = np.bincount(sequence, minlength=len(waiting))
        # Each sequence's waiting scores and then its new ones, end to end.
        queues = np.insert(scores, (np.cumsum(lengths) - lengths).repeat(delay), waiting.ravel())
        waiting[:] = queues[np.cumsum(lengths + delay)[:, None] + np.arange(-delay, 0)]
        return queues[np.arange(len(scores)) + delay * sequence]


def _count(is_counted: Array, sequence: Array, totals: Array) -> Array:
    """[n] each sequence's count before each of its rows. Adds these rows to the sequences' `totals`."""
    added = np.bincount(sequence, is_counted, len(totals))
    before = np.cumsum(is_counted) - is_counted + (totals - np.cumsum(added) + added)[sequence]
    totals += added
    return np.asarray(before)


def _climb(scores: Array, entering: Array, n_rows: Array, log_p: Array, tail: Array) -> list[float]:
    """One sequence's high rows in turn: their log p, which is `log_p` within the tail's threshold.

    Brings its `tail` up to date.
    """
    largest, before_run = tail[_LARGEST].tolist(), tail[_BEFORE_RUN].tolist()
    peak, run_end = float(tail[_RUN_PEAK]), float(tail[_RUN_END])
    found = log_p.tolist()
    for row, (score, new, n) in enumerate(np.column_stack([scores, entering, n_rows]).tolist()):
        if not _exceeds(max(score, new), before_run):
            continue
        share = (M + 1) / (n + 1)
        if n - run_end > QUIET_ROWS:
            largest = before_run = _with_score(before_run, peak, share)
            peak = before_run[0]
        if _exceeds(score, largest):
            found[row] = log(share) - M * log1p((score - largest[0]) / _excess(largest))
        largest = _with_score(largest, new, share)
        peak = max(peak, new)
        run_end = n
    tail[_LARGEST], tail[_BEFORE_RUN] = largest, before_run
    tail[_RUN_PEAK], tail[_RUN_END] = peak, run_end
    return list(found)


def _exceeds(score: float, largest: list[float]) -> bool:
    return score > largest[0] + TIE * (1 + abs(largest[0]))


def _excess(largest: list[float]) -> float:
    """S"""
    return max(sum(largest) - len(largest) * largest[0], LEAST_EXCESS)


def _with_score(largest: list[float], score: float, share: float) -> list[float]:
    """The largest scores, which are that `share` of the rows, once one more has entered."""
    if not _exceeds(score, largest):
        return largest
    # In a stream so long that the share nears the cap, the tail must still be able to rise.
    most = largest[0] + _excess(largest) * (max(share / LEAST_ENTERING, 1e3) ** (1 / M) - 1)
    return sorted([*largest[1:], min(score, most)])
