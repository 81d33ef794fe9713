"""Sequences laid side by side, so that one array operation advances them all by a step.

A lane is a short sequence, or a piece of a long one. Lanes are sorted from the longest, and rows are stored
step by step: step t holds row t of every lane that is long enough, and those are always the first lanes.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from emserve.em.arrays import Array

Steps = list[tuple[int, int]]  # where each step's rows start and stop

FEWEST_CUT = 24  # steps
ENOUGH_LANES = 40  # with this many sequences abreast, cutting them saves nothing
SHORTEST_PIECE = 192  # in which a chain can be expected to forget where it began
# A transfer matrix costs K times as much as a message. Up to these sizes the interpreter costs more still.
DIRECT_STATES, DIRECT_NUMBERS = 12, 300_000
MOST_CUT_STATES = 64  # beyond this, one step of one sequence is work enough for a call


@dataclass(frozen=True)
class Links:
    """How messages pass from lane to lane in one direction."""

    steps: Steps
    senders: Array  # lanes; within a relay, in the same order of sequences as in the relay before
    receivers: Array
    relays: Steps  # stretches of `senders`, each of which needs the one before it


@dataclass(frozen=True)
class Lanes:
    rows: Array  # [n] the row that each place holds
    following: Array  # [n] the place of the next row of the sequence, or n after its last
    heads: Array  # [sequences] the places of the first rows
    tails: Array  # [sequences] and of the last
    lane_ends: Array  # [lanes]
    forward: Links
    backward: Links
    try_forgetting: bool  # whether the pieces are long enough for that to be likely, and to pay

    def in_row_order(self, values: Array) -> Array:
        """From [places, …] to [rows, …]."""
        ordered = np.empty(values.shape)
        ordered[self.rows] = values
        return ordered


def lay_out(lengths: Array, k: int) -> Lanes:
    """The layout depends only on the data and the number of states, so results repeat to the bit."""
    n, ends = int(lengths.sum()), np.cumsum(lengths)
    piece, try_forgetting = _cutting(n, int(lengths.max()), k)
    n_pieces = -(-lengths // piece)
    last_pieces = np.cumsum(n_pieces) - 1
    piece_lengths = np.full(last_pieces[-1] + 1, piece)
    piece_lengths[last_pieces] = lengths - piece * (n_pieces - 1)
    piece_ends = np.cumsum(piece_lengths)

    pieces, offsets, steps = _abreast(piece_lengths)
    rows = (piece_ends - piece_lengths)[pieces] + offsets
    places = np.empty(n + 1, dtype=int)
    places[rows] = np.arange(n)
    following = places[rows + 1]
    following[places[ends - 1]] = n

    lane_of = places[piece_ends - piece_lengths]  # a lane's number is the place of its first row
    sequences, ranks, relays = _abreast(n_pieces - 1)
    onward, back = (last_pieces - n_pieces + 1)[sequences] + ranks, last_pieces[sequences] - ranks
    return Lanes(
        rows,
        following,
        heads=places[ends - lengths],
        tails=places[ends - 1],
        lane_ends=places[piece_ends - 1][pieces[: len(piece_lengths)]],
        forward=Links(steps, lane_of[onward], lane_of[onward + 1], relays),
        backward=Links(steps[::-1], lane_of[back], lane_of[back - 1], relays),
        try_forgetting=try_forgetting,
    )


def _cutting(n: int, longest: int, k: int) -> tuple[int, bool]:
    """The length of a piece, and whether to try forgetting."""
    if longest <= FEWEST_CUT or k > MOST_CUT_STATES:
        return longest, False
    if n < ENOUGH_LANES * longest and k <= DIRECT_STATES and n * k * k <= DIRECT_NUMBERS:
        return round(longest**0.5), False
    piece = max(round(0.3 * (n * k) ** 0.5), SHORTEST_PIECE)
    return (longest, False) if longest < 2 * piece else (piece, True)


def _abreast(lengths: Array) -> tuple[Array, Array, Steps]:
    """For runs stored step by step, longest first: each place's run and step, and each step's places."""
    order = np.argsort(-lengths, kind="stable")
    widths = len(lengths) - np.cumsum(np.bincount(lengths))[:-1]
    edges = np.append(0, np.cumsum(widths))
    offsets = np.arange(len(widths)).repeat(widths)
    return order[np.arange(edges[-1]) - edges[offsets]], offsets, list(pairwise(edges.tolist()))
