"""Messages along all the lanes at once:  m_t = b_t ∘ Aᵀ m_(t-1),  and the same backwards with A.

A piece of a long sequence needs the message that enters it. Most chains soon forget their past, so that message
is guessed from a few steps before the cut, and checked against what the neighbour then really sends. Where the
check keeps failing (a sticky chain, weak emissions, an absorbing state), each piece's K × K transfer matrix
gives it exactly. Every start takes its own route, whatever the rest of its batch needs.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from emserve.em.arrays import Array
from emserve.em.markov.algebra import Algebra
from emserve.em.markov.lanes import Lanes, Links, Steps

AGREED = 1e-12  # in every state's log-probability, however small the probability
HOPELESS = 1e-2  # a guess so far out will not be mended by one more piece's worth of forgetting

Direction = tuple[Algebra, Links]


@dataclass(frozen=True)
class Messages:
    values: Array  # [S, K, n + 1] each on a scale of its own; the extra place holds ones
    log_scales: Array  # [S, n] of what was divided out at each place

    @classmethod
    def empty(cls, algebra: Algebra, densities: Array) -> "Messages":
        size, k, n = densities.shape
        values = np.empty((size, k, n + 1))
        values[..., n] = algebra.one
        return cls(values, np.zeros((size, n)))


def pass_messages(algebra: Algebra, densities: Array, lanes: Lanes, backward: bool = True) -> list[Messages]:
    """α_t ∝ p(z_t, x up to t) and then, if asked for, b_t β_t ∝ p(x from t on | z_t).

    `densities` [S, K, n] are in the algebra's terms, with the initial distribution already in the first rows.
    """
    directions = [(algebra, lanes.forward), *([(algebra.reversed(), lanes.backward)] if backward else [])]
    found = [Messages.empty(algebra, densities) for _ in directions]
    blank = np.full((*densities.shape[:2], len(lanes.lane_ends)), algebra.one)
    if not lanes.burn_in:
        _sweep_exactly(directions, densities, blank, found)
        return found
    guesses = [
        _handed_on(each, links, _sweep(each, densities, links.steps[-lanes.burn_in :], blank, out.values))
        for (each, links), out in zip(directions, found, strict=True)
    ]
    _sweep_until_agreed(directions, densities, guesses, found, tries=2)
    return found


def _sweep(
    algebra: Algebra,
    densities: Array,
    steps: Steps,
    entering: Array,
    out: Array,
    log_scales: Array | None = None,
) -> Array:
    """Fills `out` over the given steps. Gives the messages [S, K, lanes] that leave the lanes."""
    state = entering.copy()
    times, propagate, every = algebra.times, algebra.propagate, algebra.rescale_every
    for count, (start, stop) in enumerate(steps, 1):
        live = state[..., : stop - start]
        messages = times(live, densities[..., start:stop], out=out[..., start:stop])
        if count % every == 0:
            totals = algebra.rescale(messages)
            if log_scales is not None:
                log_scales[:, start:stop] = algebra.log(totals[:, 0])
        propagate(messages, live)
    return state


def _handed_on(algebra: Algebra, links: Links, leaving: Array) -> Array:
    sent = leaving.take(links.senders, axis=-1)
    algebra.rescale(sent)
    entering = np.full_like(leaving, algebra.one)
    entering[..., links.receivers] = sent
    return entering


def _sweep_until_agreed(
    directions: Sequence[Direction], densities: Array, guesses: list[Array], found: list[Messages], tries: int
) -> None:
    gaps, better = np.zeros(len(densities)), []
    for (algebra, links), guess, out in zip(directions, guesses, found, strict=True):
        leaving = _sweep(algebra, densities, links.steps, guess, out.values, out.log_scales)
        better.append(sent := _handed_on(algebra, links, leaving))
        apart = np.where(sent == guess, 0, abs(algebra.log(algebra.over(sent, guess))))
        gaps = np.maximum(gaps, apart.max(axis=(1, 2)))

    exact = gaps > (HOPELESS if tries > 1 else AGREED)
    for chosen in (exact, (gaps > AGREED) & ~exact):
        if not chosen.any():
            continue
        starts = slice(None) if chosen.all() else chosen  # a slice copies nothing
        some = [(algebra.take(chosen), links) for algebra, links in directions]
        redone = [Messages(out.values[starts], out.log_scales[starts]) for out in found]
        if chosen is exact:
            _sweep_exactly(some, densities[starts], np.full_like(better[0][starts], algebra.one), redone)
        else:
            _sweep_until_agreed(some, densities[starts], [sent[starts] for sent in better], redone, tries - 1)
        for out, part in zip(found, redone, strict=True):
            out.values[starts], out.log_scales[starts] = part.values, part.log_scales


def _sweep_exactly(
    directions: Sequence[Direction], densities: Array, blank: Array, found: list[Messages]
) -> None:
    algebra, links = directions[0]
    transfers = _transfers(algebra, densities, links.steps) if links.relays else None
    for (algebra, links), out in zip(directions, found, strict=True):
        entering = blank.copy()
        if transfers is not None:
            entering[..., links.receivers] = _relayed(algebra, links, transfers)
            transfers = transfers.swapaxes(1, 2)
        _sweep(algebra, densities, links.steps, entering, out.values, out.log_scales)


def _propagate_columns(algebra: Algebra, matrices: Array) -> Array:
    return algebra.propagate(matrices.reshape(*matrices.shape[:2], -1)).reshape(matrices.shape)


def _transfers(algebra: Algebra, densities: Array, steps: Steps) -> Array:
    """[S, last state, first state, lanes]: diag(b_L) Aᵀ … Aᵀ diag(b_1) of each lane, up to its scale."""
    width = steps[0][1]
    diagonal = np.eye(densities.shape[1], dtype=bool)[..., None]
    live = np.where(diagonal, densities[:, :, None, :width], algebra.zero)
    transfers = np.empty_like(live)
    for count, (start, stop) in enumerate(steps[1:], 2):
        if stop - start < width:
            transfers[..., stop - start : width] = live[..., stop - start :]
            width = stop - start
            live = live[..., :width]
        live = _propagate_columns(algebra, live)
        algebra.times(live, densities[:, :, None, start:stop], out=live)
        if count % algebra.rescale_every == 0:
            algebra.rescale(live, axis=(1, 2))
    transfers[..., :width] = live
    return transfers


def _relayed(algebra: Algebra, links: Links, transfers: Array) -> Array:
    """[S, K, senders] what each lane sends on, from the end of its sequence at which messages begin."""
    carried = _propagate_columns(algebra, transfers.take(links.senders, axis=-1))
    state = np.full((*carried.shape[:2], links.relays[0][1]), algebra.one)
    sent = []
    for start, stop in links.relays:
        terms = algebra.times(carried[..., start:stop], state[:, None, :, : stop - start])
        state = algebra.plus.reduce(terms, axis=2)
        algebra.rescale(state)
        sent.append(state)
    return np.concatenate(sent, axis=-1)
