"""Messages along all the lanes at once:  m_t = b_t ∘ Aᵀ m_(t-1),  and the same backwards with A.

A piece of a long sequence needs the message that enters it. Most chains soon forget their past, so all pieces
run from a blank message, and then again from their neighbours' until the two runs agree. Where that takes too
long (a sticky chain, weak emissions, an absorbing state), each piece's K × K transfer matrix gives the message
exactly. Every start takes its own route, whatever the rest of its batch needs.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from emserve.em import interruption
from emserve.em.arrays import Array
from emserve.em.markov.algebra import Algebra
from emserve.em.markov.lanes import Lanes, Links, Steps

AGREED = 1e-12  # in every state's log-probability, however small the probability
STRIDE = 16  # steps between comparisons, which therefore fall on messages just rescaled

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
    unsettled = np.full(len(densities), not lanes.try_forgetting)
    for (each, links), out in zip(directions, found, strict=True):
        if not unsettled.all():
            leaving = _sweep(each, densities, links.steps, blank, out.values, out.log_scales)
            unsettled[_rerun(each, links, densities, leaving, out, np.flatnonzero(~unsettled))] = True
    if unsettled.all():
        _sweep_exactly(directions, densities, blank, found)
    elif unsettled.any():
        densities = densities[unsettled]
        redone = [Messages.empty(algebra, densities) for _ in directions]
        _sweep_exactly(
            [(each.take(unsettled), links) for each, links in directions], densities, blank[unsettled], redone
        )
        for out, part in zip(found, redone, strict=True):
            out.values[unsettled], out.log_scales[unsettled] = part.values, part.log_scales
    return found


def _sweep(
    algebra: Algebra,
    densities: Array,
    steps: Steps,
    entering: Array,
    out: Array,
    log_scales: Array,
) -> Array:
    """Fills `out` over the given steps. Gives the messages [S, K, lanes] that leave the lanes."""
    state = entering.copy()
    times, propagate, every = algebra.times, algebra.propagate, algebra.rescale_every
    for count, (start, stop) in enumerate(steps, 1):
        interruption.check()
        live = state[..., : stop - start]
        messages = times(live, densities[..., start:stop], out=out[..., start:stop])
        if count % every == 0:
            log_scales[:, start:stop] = algebra.log(algebra.rescale(messages)[:, 0])
        propagate(messages, live)
    return state


def _handed_on(algebra: Algebra, links: Links, leaving: Array) -> Array:
    sent = leaving.take(links.senders, axis=-1)
    algebra.rescale(sent)
    entering = np.full_like(leaving, algebra.one)
    entering[..., links.receivers] = sent
    return entering


def _rerun(
    algebra: Algebra, links: Links, densities: Array, leaving: Array, out: Messages, starts: Array
) -> list[int]:
    """Mend `out` for the given starts, which left the lanes with `leaving`. Gives those that it gave up on."""
    length, state, algebra = len(links.steps), leaving[starts], algebra.take(starts)
    patience = length * (1 + densities.shape[1] / 3)  # about what transfer matrices would cost, in steps
    done, given_up = 0, []
    while len(starts):
        if done % length == 0:
            state = _handed_on(algebra, links, state)
        steps = links.steps[done % length :][:STRIDE]
        done += len(steps)
        low, high = min(steps)[0], max(steps)[1]
        values, log_scales = np.empty((*state.shape[:2], high - low)), np.zeros((len(starts), high - low))
        local = [(start - low, stop - low) for start, stop in steps]
        state = _sweep(algebra, densities[starts, :, low:high], local, state, values, log_scales)

        new, old = values[..., slice(*local[-1])], out.values[starts, :, slice(*steps[-1])]
        gaps = np.where(new == old, 0, abs(algebra.log(algebra.over(new, old)))).max(axis=1)
        out.values[starts, :, low:high], out.log_scales[starts, low:high] = values, log_scales
        going = gaps.max(axis=1) > AGREED
        if done > 3 * STRIDE:
            # Gaps shrink geometrically, and the slowest lane takes about twice as long as the typical one.
            typical = np.sort(gaps, axis=1)[:, gaps.shape[1] // 2]
            hopeless = going & ((typical > AGREED ** min(2 * done / patience, 1)) | (done > patience))
            given_up += starts[hopeless].tolist()
            going &= ~hopeless
        if not going.all():
            starts, state, algebra = starts[going], state[going], algebra.take(going)
    return given_up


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
        interruption.check()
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
    algebra.rescale(carried, axis=(1, 2))
    matrices = np.ascontiguousarray(np.moveaxis(carried, -1, 0))
    sent = np.empty(matrices.shape[:3])
    state = np.full_like(sent[: links.relays[0][1]], algebra.one)
    for count, (start, stop) in enumerate(links.relays, 1):
        state = algebra.transfer(matrices[start:stop], state[: stop - start], sent[start:stop])
        if count % algebra.rescale_every == 0:
            algebra.rescale(state, axis=2)
    algebra.rescale(sent, axis=2)
    return np.moveaxis(sent, 0, -1)
