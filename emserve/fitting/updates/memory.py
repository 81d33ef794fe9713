"""A model's memory: made from a fit's last pass, discounted, and joined with the next fit's."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from emserve.documents.memory import Memory, StoredArrays
from emserve.em.data import Variable
from emserve.em.means import constant_mean_sums
from emserve.em.pooling import converted, discounted, places_among, scattered
from emserve.model.classes import EmitsByClass
from emserve.model.family import Family
from emserve.model.retaining import Retaining
from emserve.numerics.arrays import Array, Parameters, Statistics, Sums

# Those sums of the last pass that the summary and the criteria read.
DESCRIBING = (
    *("n", "n_rows", "n_sequences", "n_cells", "sizes", "members", "certainty", "entropy", "log_certainty"),
    *("moments", "level_counts", "cell_totals", "means"),
)
HASH_DIGITS = 16
LEAST_WEIGHT = 1e-3  # below it, a part no longer counts


def part_key(content_hash: str) -> str:
    return content_hash[:HASH_DIGITS]


def discounted_memory(memory: Memory, weight: float) -> Memory:
    parts = {key: weight * earlier for key, earlier in memory.parts.items()}
    return replace(
        memory,
        statistics=StoredArrays.of(discounted(memory.statistics.arrays(), weight)),
        entropy=weight * memory.entropy,
        description=StoredArrays.of(
            {name: weight * sums for name, sums in memory.description.arrays().items()}
        ),
        parts={key: left for key, left in parts.items() if left >= LEAST_WEIGHT},
    )


def converted_memory(memory: Memory, family: Family, source: Family) -> Memory:
    """The memory of `source`, for a family that has the same columns and perhaps more levels."""
    description = memory.description.arrays()
    if "level_counts" in description:
        places, size = _level_places(family.variables, source.variables)
        description["level_counts"] = scattered(description["level_counts"], places, size)
    statistics = converted(family, memory.statistics.arrays(), source)
    return replace(memory, statistics=StoredArrays.of(statistics), description=StoredArrays.of(description))


def _level_places(variables: Sequence[Variable], earlier: Sequence[Variable]) -> tuple[Array, int]:
    """Where the earlier levels are among all the levels end to end, and how many those are."""
    places: list[int] = []
    first = 0
    for ours, theirs in zip(variables, earlier, strict=True):
        places.extend(first + places_among(ours.levels or (), theirs.levels or ()))
        first += len(ours.levels or ())
    return np.array(places, dtype=int), first


def with_earlier_rows(family: Family, parameters: Parameters, sums: Sums, earlier: Memory | None) -> Sums:
    """A last pass's sums, with those that describe rows taken over the earlier rows too."""
    if earlier is None:
        return sums
    sums = sums | {name: sums[name] + before for name, before in earlier.description.arrays().items()}
    if "means" in sums and isinstance(family, EmitsByClass) and not family.emission.means_vary_by_row:
        # These are the model's means, so the earlier rows have the new ones too. Any noise keeps its own.
        k = family.n_components
        means = family.emission.class_means(parameters)
        sums["means"][:, :k] = constant_mean_sums(family.variables, means, sums["means"][0, :k, :1])
    return sums


def earlier_log_likelihood(family: Family, parameters: Parameters) -> float:
    """The lower bound on it, which is 0 without earlier rows."""
    return float(family.earlier_log_likelihood(parameters)[0]) if isinstance(family, Retaining) else 0.0


def entropies_of(
    family: Family, parameters: Parameters, statistics: Statistics, log_likelihood: Array
) -> Array:
    """[S] H = ℓ − Q of all the rows that count, from the E-step of the fit's own. NaN if the family has no memory."""
    if not family.can_pool:
        return np.full(len(log_likelihood), np.nan)
    if isinstance(family, Retaining):
        statistics = family.with_earlier(statistics)
        log_likelihood = log_likelihood + family.earlier_log_likelihood(parameters)
    return np.asarray(log_likelihood - family.expected_log_density(statistics, parameters))


def memory_of(family: Family, statistics: Statistics, entropy: float, sums: Sums) -> Memory | None:
    """From the E-step of the fit's own rows, and the sums of `with_earlier_rows`. None without an entropy."""
    if not np.isfinite(entropy):
        return None
    if isinstance(family, Retaining):
        statistics = family.with_earlier(statistics)
    description = {name: sums[name] for name in DESCRIBING if name in sums}
    return Memory(
        statistics=StoredArrays.of(statistics), entropy=entropy, description=StoredArrays.of(description)
    )
