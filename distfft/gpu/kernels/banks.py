"""Lays a tile out in shared memory, with gaps that send neighbouring threads to different banks."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from distfft.geometry.partition import Integers

BANK_BYTES = 128
SAMPLED_THREADS, TRIALS, ROUNDS = 96, 64, 8
NO_GAP = -1


class Place(NamedTuple):
    """A digit of the positions along one of the tile's axes."""

    axis: int
    number: int
    radix: int


class Index(NamedTuple):
    """Counts along one axis of the tile, in these places, the least significant first. The last has no bound."""

    extent: int
    places: tuple[Place, ...]

    def digits(self, positions: Integers) -> Integers:
        return np.array(np.unravel_index(positions, [*(each.radix for each in self.places[:-1]), 2**31], "F"))


class Layout(NamedTuple):
    strides: dict[Place, int]
    slots: int

    def offsets(self, index: Index, positions: Integers) -> Integers:
        return np.array([self.strides[place] for place in index.places]) @ index.digits(positions)

    def offset_source(self, index: Index, position: str) -> str:
        """Each carry into a higher place adds the gap that lies before it."""
        terms, unit, expected = [], 1, 0
        for place in index.places:
            terms.append(f"int(uint32({position}) / {unit}) * {self.strides[place] - expected}")
            unit, expected = unit * place.radix, self.strides[place] * place.radix
        return " + ".join(terms)


@lru_cache(maxsize=256)
def lay_out_tile(
    axes: tuple[Index, ...], loops: tuple[tuple[Index, ...], ...], slot_bytes: int, most_slots: int
) -> Layout:
    """The axes and their places come in the order of memory, and a loop's indices in that of its threads."""
    places, banks = [place for axis in axes for place in axis.places], BANK_BYTES // slot_bytes
    digits = np.concatenate([_sampled(loop, places) for loop in loops], axis=1, dtype=np.float32)
    # Only a stride's remainder matters. The search changes one or two at a time, from several starts.
    rng, best = np.random.default_rng(0), (math.inf, np.full(len(places), NO_GAP))
    for _ in range(ROUNDS):
        trials = np.tile(best[1], (TRIALS, 1))
        changed = rng.random(trials.shape) < 2 / len(places)
        changed[0] = changed[:, 0] = False
        trials[changed] = np.maximum(rng.integers(-banks // 2, banks, changed.sum()), NO_GAP)
        strides, slots = _strides(axes, trials, banks)
        hits = ((strides % banks).astype(np.float32) @ digits).astype(np.int64) & (banks - 1)
        counts = np.bincount(np.arange(hits.size) // banks * banks + hits.ravel(), minlength=hits.size)
        conflicts = counts.reshape(TRIALS, -1, banks).max(axis=2).mean(axis=1)
        costs = np.where(slots > most_slots, np.inf, conflicts + slots / most_slots / 8)
        best = costs.min(), trials[costs.argmin()]
        if conflicts[costs.argmin()] == 1:
            break
    strides, slots = _strides(axes, best[1][None], banks)
    return Layout(dict(zip(places, strides[0].tolist(), strict=True)), int(slots[0]))


def _sampled(loop: Sequence[Index], places: Sequence[Place]) -> Integers:
    """The digits at which the first threads work."""
    digits, rest = np.zeros((len(places), SAMPLED_THREADS), np.int64), np.arange(SAMPLED_THREADS)
    for index in loop:
        rest, positions = np.divmod(rest, index.extent)
        digits[[places.index(place) for place in index.places]] = index.digits(positions)
    return digits


def _strides(axes: Sequence[Index], remainders: Integers, banks: int) -> tuple[Integers, Integers]:
    """For each row of the remainders that they should leave, the strides of the places and the size of the tile."""
    strides, size = list[Integers](), np.ones(len(remainders), np.int64)
    for axis in axes:
        for place in axis.places:
            wanted = remainders[:, len(strides)]
            strides.append(size + (wanted - size) % banks * (wanted != NO_GAP))
            size = strides[-1] * place.radix
        # A real line's Nyquist mode lies past its last place.
        beyond = axis.extent - math.prod(place.radix for place in axis.places)
        size = size + beyond * strides[-len(axis.places)]
    return np.transpose(strides), size
