"""Dawid and Skene's (1979) model of votes:  p(an item's votes) = Σ_k π_k Π_votes θ[rater, k, vote].

For raters who share their errors, see opinions.py.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from emserve.distributions.probabilities import MixingWeights, Probabilities
from emserve.em.axes import NamedArray, Path
from emserve.em.composite import Composite
from emserve.em.data import Rows, Unit, Variable
from emserve.em.many_densities import MOST_FEATURES
from emserve.em.model import Cost
from emserve.em.parameters import ParameterSpec, bad_init, parse_parameter, refuse_unknown
from emserve.em.pooling import places_among, scattered
from emserve.em.prior import NeedsPrior, Prior
from emserve.errors import Notice
from emserve.families.dawid_skene import pairs
from emserve.families.dawid_skene.initialization import MajorityVote, pooled_confusion
from emserve.families.dawid_skene.many_panels import ManyPanels
from emserve.families.dawid_skene.opinions import (
    OF_OPINIONS,
    OF_VOTES,
    OPINIONS,
    Evidence,
    given_sets,
    rater_sets,
)
from emserve.families.dawid_skene.votes import FEWEST_VOTES, VoteCounts
from emserve.model.family import Family, Initializer
from emserve.model.many_passes import ManyPasses
from emserve.model.residuals import HasPairResiduals
from emserve.model.results import RowResults
from emserve.numerics import arrays, simplex
from emserve.numerics.arrays import Array, Parameters, Statistics, Sums, normalize

SAMPLED_VOTES = 10  # on an item, at most
LISTED = 5
# A confusion is mostly chance with fewer votes for each class. That matters once such raters cast this share.
VOTES_PER_CLASS = 30
NOTABLE_SHARE = 0.1
PSEUDO_VOTES = 5  # for each class, of the weak prior
FEWEST_RATERS = 5
UNTESTABLE = Notice(
    "not_computed",
    f"With fewer than {FEWEST_RATERS} raters, a bias that all but one share looks like the truth, and leaves no "
    "residual. Only gold answers in model.label_column can show it.",
)


class Prepared(NamedTuple):
    log_weights: Array  # [S, K, 1]
    log_confusions: Array  # [R K, S K] by rater and vote
    opinions: Array | None  # [S, sets, K, K]


class RaterModel(Family, Composite, HasPairResiduals):
    """In the parameter "confusions", a dependent rater's rows are its set's opinions. Users see the true classes."""

    unit = Unit.ITEM
    unimodal = True  # other optima exist, but only the one above the majority vote keeps the classes' meaning
    sample_windows = 1
    block_rows = 2**16

    def __init__(
        self,
        rater: Variable,
        vote: Variable,
        may_use_prior: bool = False,
        has_gold: bool = False,
        dependent: Sequence[Sequence[str]] = (),
    ) -> None:
        """With `may_use_prior`, it also warns of raters whose votes are merely too few to do without one."""
        assert rater.levels and vote.levels
        self._has_gold = has_gold
        self._votes_per_class = VOTES_PER_CLASS * may_use_prior
        self.variables = (rater, vote)
        self.raters = rater.levels
        self.classes = vote.levels
        n_raters = len(self.raters)
        k = len(self.classes)
        self.sets = rater_sets(dependent, self.raters)
        self.set_of = np.full(n_raters, -1)  # −1 for an independent rater
        for number, each in enumerate(self.sets):
            self.set_of[each.members] = number
        self._confusions = Probabilities("confusions", "counts", (n_raters, k, k), axes=(1,))
        factors = [MixingWeights(k), self._confusions]
        if self.sets:
            factors.append(Probabilities(OPINIONS, "opinion_counts", (len(self.sets), k, k), axes=(1, 2)))
        super().__init__(factors)
        self.variant = self.set_of.tobytes()
        self.cost = Cost(row=10 + 5 * k, step=5_000 + 100 * n_raters * k * k + 50_000 * len(self.sets))

    def has_observations(self, rows: Rows) -> Array:
        return np.logical_or.reduceat(~np.isnan(rows.values).any(axis=0), rows.first_rows)

    def n_values(self, n_cells: Array) -> float:
        return float(n_cells.min())  # a vote takes a cell of each column

    def pack(self, rows: Rows) -> VoteCounts:
        return VoteCounts.of(rows, len(self.raters), self.n_components, self.sets)

    def initializer(self, rows: Rows) -> Initializer:
        return MajorityVote(self, self.pack(rows))

    def use_prior(self, prior: Prior) -> None:
        """Each rater is shrunk to the pooled confusion, as the majority vote shows it."""
        super().use_prior(prior)
        if not self._confusions.fixed:
            # Without the sets, so that models with different sets have one prior, and can be compared.
            votes = VoteCounts.of(prior.rows, len(self.raters), self.n_components)
            counts = MajorityVote(self, votes).counts(np.ones(len(self.raters)))["counts"]
            self._confusions.pseudo_counts = PSEUDO_VOTES * pooled_confusion(counts, 1 / self.n_components)[0]

    def prior_constants(self) -> dict[str, Array]:
        assert self._confusions.pseudo_counts is not None
        return {"pseudo_counts": self._confusions.pseudo_counts[None]}

    def use_prior_constants(self, constants: dict[str, Array]) -> None:
        self._confusions.pseudo_counts = constants["pseudo_counts"]

    def prepare(self, parameters: Parameters) -> Prepared:
        weights = parameters["weights"]
        logs = simplex.finite_log(parameters["confusions"]).transpose(1, 3, 0, 2).reshape(-1, weights.size)
        return Prepared(simplex.finite_log(weights)[..., None], logs, parameters.get(OPINIONS))

    def _posterior(self, prepared: Prepared, votes: VoteCounts) -> tuple[Array, Array, list[Evidence]]:
        """[S, K, items], the log-densities [S, items], and each set's evidence."""
        log_weights, logs, opinions = prepared
        scores = np.add((votes.counts @ logs).T.reshape(*log_weights.shape[:2], -1), log_weights, order="C")
        evidence = []
        for number, own in enumerate(votes.of_sets):
            assert opinions is not None
            evidence.append(Evidence(own, opinions[:, number], logs))
            scores[..., own.items] += evidence[-1].log_likelihoods
        totals, log_density = normalize(scores, votes.allowed)
        scores /= totals[:, None]
        return scores, log_density, evidence

    def e_step(self, prepared: Prepared, block: VoteCounts) -> Sums:
        posterior, log_density, evidence = self._posterior(prepared, block)
        posterior *= block.weights
        return {
            "log_likelihood": (log_density * block.weights).sum(axis=-1),
            "with_enough_votes": np.full(len(posterior), block.with_enough_votes),
            **block.sums(posterior, [each.opinions(posterior) for each in evidence]),
        }

    def many_passes(self, families: Sequence[Any], rows: Sequence[Rows]) -> ManyPasses:
        is_small = not self.sets and len(self.raters) * self.n_components <= MOST_FEATURES
        return (ManyPanels if is_small else ManyPasses)(families, rows)

    def finalize_statistics(self, parameters: Parameters, sums: Sums) -> Statistics:
        return super().finalize_statistics(parameters, sums) | {
            "with_enough_votes": sums["with_enough_votes"]
        }

    def convert_statistics(self, statistics: Statistics, source: Any) -> Statistics:
        converted = {"counts": _moved(statistics["counts"], source.raters, self.raters)}
        if self.sets:
            none = np.zeros_like(statistics["counts"][:, :0])
            earlier = [each.name for each in source.sets]
            names = [each.name for each in self.sets]
            converted["opinion_counts"] = _moved(statistics.get("opinion_counts", none), earlier, names)
        return converted

    def confusions(self, parameters: Parameters) -> Array:
        """[R, true class, vote] of one run."""
        confusions = parameters["confusions"][0].copy()
        for number, each in enumerate(self.sets):
            confusions[each.members] = parameters[OPINIONS][0, number] @ confusions[each.members]
        return confusions

    def accuracies(self, parameters: Parameters) -> Array:
        return np.diagonal(self.confusions(parameters), axis1=1, axis2=2) @ parameters["weights"][0]

    def _counts_by_class(self, statistics: Statistics) -> Array:
        """[S, R, true class, vote]. A member's counts are shared among the classes as its set's opinions are."""
        counts = statistics["counts"].copy()
        for number, each in enumerate(self.sets):
            joint = statistics["opinion_counts"][:, [number]]
            classes = joint / np.maximum(joint.sum(axis=2, keepdims=True), 1e-300)
            counts[:, each.members] = classes @ counts[:, each.members]
        return counts

    def _switched(self, counts: Array) -> Array:
        """[K] the classes that would agree with more of their items' votes under each other's names.

        Gold answers, like fixed confusions, say what each class means.
        """
        pooled = np.nan_to_num(counts.sum(axis=0))
        classes, names = linear_sum_assignment(pooled + np.eye(len(pooled)), maximize=True)
        return (names != classes) & (not self._confusions.fixed and not self._has_gold)

    def degenerate(self, statistics: Statistics, parameters: Parameters) -> Array:
        """A run whose classes have changed names never beats one whose classes have not."""
        return np.array([self._switched(counts).any() for counts in self._counts_by_class(statistics)])

    def diagnose(self, statistics: Statistics, parameters: Parameters) -> list[Notice]:
        notices = []
        counts = self._counts_by_class(statistics)[0]
        if (switched := self._switched(counts)).any():
            detail = (
                f"Items of the classes {_listed(self.variables[1], switched)} get more votes for each other's class "
                "than for their own, so these names may be swapped. Check the confusions before using the labels."
            )
            notices.append(Notice("classes_switched", detail))
        if self._confusions.fixed:
            return notices
        if not statistics["with_enough_votes"][0]:
            counted = ", if those of a set of dependent raters count as one" if self.sets else ""
            detail = (
                f"No item has {FEWEST_VOTES} votes{counted}, so the data cannot tell raters' errors from the classes' "
                "shares. Collect more independent votes on some items, or give gold answers in model.label_column."
            )
            notices.append(Notice("not_identified", detail))
        for number, each in enumerate(self.sets):
            if np.isclose(counts[each.members].sum(), statistics["opinion_counts"][0, number].sum()):
                detail = (
                    f"No item has two votes from the set {each.name!r:.200}, so the data cannot tell its shared "
                    "errors from its members' own. Their accuracies hold. Take it out of model.dependent_raters."
                )
                notices.append(Notice("not_identified", detail))
                break
        k = self.n_components
        n_votes = counts.sum(axis=(1, 2)).round()
        few = n_votes < max(self._votes_per_class, k - 1) * k
        if n_votes[few].sum() > NOTABLE_SHARE * n_votes.sum() or (n_votes < k * (k - 1)).any():
            detail = (
                f"{few.sum():,} of the raters ({_listed(self.variables[0], few)}) have too few votes to determine "
                "their own confusions and accuracy. Collect more of their votes, or give them "
                "one shared name."
            )
            notices.append(NeedsPrior("few_rows", detail))
        return notices

    def rater_pairs(
        self, parameters: Parameters, blocks: Iterable[Rows], is_sampled: bool
    ) -> pairs.RaterPairs:
        scored = ((rows, self.infer(parameters, rows).class_probabilities) for rows in blocks)
        return pairs.rater_pairs(self.confusions(parameters), scored, is_sampled)

    def pair_residuals(
        self, parameters: Parameters, blocks: Iterable[Rows], is_sampled: bool, notices: list[Notice]
    ) -> list[dict[str, Any]]:
        """Those within a set show how much its members share."""
        if len(self.raters) < FEWEST_RATERS and not self._has_gold:
            notices.append(UNTESTABLE)
        return pairs.listed_raters(self.raters, self.rater_pairs(parameters, blocks, is_sampled))

    def pair_bytes(self, block_rows: int, n_rows: int) -> float:
        return pairs.n_bytes(len(self.raters), block_rows, n_rows)

    def pair_warnings(self, parameters: Parameters, sample: Rows, is_sampled: bool) -> list[Notice]:
        found = self.rater_pairs(parameters, [sample], is_sampled)
        return pairs.dependence_warnings(self.raters, found.across(self.set_of))

    def _by_rater(self, parameter: str, path: Path, rater: str) -> NamedArray:
        """The component is the true class or the opinion that is given, and the level is what follows from it."""
        axes = self.named_array(parameter, "component", level=self.variables[1].levels or ()).axes
        return NamedArray(parameter, axes, path, {"rater": rater})

    def _confusion_arrays(self, chosen: Array) -> list[NamedArray]:
        names = [self.raters[place] for place in np.flatnonzero(chosen)]
        return [self._by_rater("confusions", ("confusions", name), name) for name in names]

    def named_arrays(self) -> list[NamedArray]:
        named = [self.named_array("weights", "component"), *self._confusion_arrays(self.set_of < 0)]
        for each in self.sets:
            named.append(self._by_rater(OF_OPINIONS, (OPINIONS, each.name, OF_OPINIONS), each.name))
            names = [self.raters[member] for member in each.members]
            named += [self._by_rater(OF_VOTES, (OPINIONS, each.name, OF_VOTES, name), name) for name in names]
        return named

    def derived_arrays(self) -> list[NamedArray]:
        return self._confusion_arrays(self.set_of >= 0)

    def export(self, parameters: Parameters) -> dict[str, Any]:
        exported = {
            "classes": list(self.classes or ()),
            "weights": parameters["weights"][0].tolist(),
            "confusions": dict(zip(self.raters, self.confusions(parameters).tolist(), strict=True)),
        }
        for number, each in enumerate(self.sets):
            exported.setdefault(OPINIONS, {})[each.name] = {
                "raters": list(each.listed),
                OF_OPINIONS: parameters[OPINIONS][0, number].tolist(),
                OF_VOTES: {self.raters[at]: parameters["confusions"][0, at].tolist() for at in each.members},
            }
        return exported

    def parse(self, given: dict[str, Any]) -> Parameters:
        """Raters and classes that are not given begin like the others. Raters that the model lacks are ignored.

        A set's own tables overrule its members' confusions.
        """
        refuse_unknown(given, ["classes", "weights", "confusions", OPINIONS])
        k = self.n_components
        known = len(given.get("classes") or self.classes or ())
        parameters = {}
        if given.get("weights") is not None:
            weights = parse_parameter("weights", ParameterSpec((known,), "simplex", 0), given["weights"])
            if (weights <= 0).any():
                raise bad_init("weights", "must be positive: a class of weight 0 could never gain an item")
            parameters["weights"] = simplex.with_new_levels(weights, k)
        entries = given_sets(given)
        by_rater = {
            rater: (f"confusions.{rater}", table) for rater, table in (given.get("confusions") or {}).items()
        }
        by_set = {}
        for name in (each.name for each in self.sets if each.name in entries):
            path = f"{OPINIONS}.{name}"
            by_set[name] = f"{path}.{OF_OPINIONS}", entries[name].get(OF_OPINIONS)
            for rater, table in entries[name][OF_VOTES].items():
                by_rater[rater] = f"{path}.{OF_VOTES}.{rater}", table
        present = np.array([rater in by_rater for rater in self.raters])
        fixed = {name for each in self.factors for name in each.fixed}
        if known < k and fixed:
            new = _listed(self.variables[1], np.arange(k) >= known)
            raise bad_init("classes", f"lacks the data's votes {new}, so nothing can be fixed")
        if by_rater and not present.all() and self._confusions.fixed:
            raise bad_init(
                "confusions", f"is fixed, but lacks the raters {_listed(self.variables[0], ~present)}"
            )
        if lacking := [each.name for each in self.sets if each.name not in by_set and OPINIONS in fixed]:
            raise bad_init(OPINIONS, f"is fixed, but lacks the set {lacking[0]!r}")
        if present.any():
            parameters["confusions"] = _parse_tables(by_rater, self.raters, known, k)
        if by_set:
            parameters[OPINIONS] = _parse_tables(by_set, [each.name for each in self.sets], known, k)
        return parameters

    def infer(self, parameters: Parameters, rows: Rows) -> RowResults:
        (posterior,), (log_density,), _ = self._posterior(self.prepare(parameters), self.pack(rows))
        return RowResults(label=posterior.argmax(axis=0), probabilities=posterior.T, log_density=log_density)

    def impute(self, parameters: Parameters, rows: Rows) -> Array:
        """The vote that the row's rater, or if unknown the average rater, would most likely have cast."""
        return self._with_votes(
            parameters, rows, lambda chances: chances, lambda chances: chances.argmax(axis=1)
        )

    def draw_missing(self, parameters: Parameters, rows: Rows, rng: np.random.Generator) -> Array:
        def drawn(chances: Array) -> Array:
            return arrays.draw(chances, rng)

        return self._with_votes(
            parameters, rows, lambda chances: np.eye(self.n_components)[drawn(chances)], drawn
        )

    def _with_votes(
        self,
        parameters: Parameters,
        rows: Rows,
        settle: Callable[[Array], Array],
        choose: Callable[[Array], Array],
    ) -> Array:
        """The rows' cells, with each blank vote chosen from its chances.

        `settle` takes the chances [n, K] of classes or opinions, and may make one in each row certain.
        """
        assert rows.lengths is not None
        (posterior,), _, evidence = self._posterior(self.prepare(parameters), self.pack(rows))
        classes = settle(posterior.T)
        raters, votes = rows.values
        blank = np.isnan(votes)
        items = np.arange(len(classes)).repeat(rows.lengths)[blank]
        raters = np.nan_to_num(raters[blank], nan=-1).astype(int)
        seen = classes[items]  # what each rater votes on: the class, or the opinion of its set
        for number, each in enumerate(evidence):
            opinions = classes @ parameters[OPINIONS][0, number]
            opinions[each.votes.items] = each.opinions(classes.T[None])[0][0].T
            is_own = np.isin(raters, each.votes.members)
            seen[is_own] = settle(opinions)[items[is_own]]
        average = self.confusions(parameters).mean(axis=0, keepdims=True)
        tables = np.concatenate([parameters["confusions"][0], average])
        filled = rows.values.copy()
        filled[1, blank] = choose(np.vecmat(seen, tables[raters]))
        return filled

    def sample(self, parameters: Parameters, n: int, rng: np.random.Generator) -> Rows:
        """Each item is seen by a panel of distinct raters: all of them, if they are few."""
        n_raters = len(self.raters)
        panel = min(n_raters, SAMPLED_VOTES)
        items, seats = np.divmod(np.arange(n), panel)
        n_items = items[-1] + 1
        raters = rng.permutation(n_raters)[(rng.integers(n_raters, size=n_items)[items] + seats) % n_raters]
        classes = rng.choice(self.n_components, size=n_items, p=parameters["weights"][0])
        seen = classes[items]
        for number in range(len(self.sets)):
            opinions = arrays.draw(parameters[OPINIONS][0, number, classes], rng)
            seen = np.where(self.set_of[raters] == number, opinions[items], seen)
        votes = arrays.draw(parameters["confusions"][0, raters, seen], rng)
        return Rows(np.array([raters, votes], dtype=float), np.ones(n), lengths=np.bincount(items))

    def tables(self, parameters: Parameters) -> list[dict[str, Any]]:
        recalls = np.diagonal(self.confusions(parameters), axis1=1, axis2=2)
        figures = np.column_stack([self.accuracies(parameters), recalls]).tolist()
        return [
            {
                "title": "Accuracy of each rater",
                "columns": ["rater", "accuracy", *(f"on class {name}" for name in self.classes or ())],
                "rows": [[rater, *row] for rater, row in zip(self.raters, figures, strict=True)],
            }
        ]


def _moved(counts: Array, earlier: Sequence[str], names: Sequence[str]) -> Array:
    """Tables [S, earlier, K, K] at their names' places among `names`, with zeros for the others."""
    return np.moveaxis(scattered(np.moveaxis(counts, 1, -1), places_among(names, earlier), len(names)), -1, 1)


def _parse_tables(given: dict[str, tuple[str, Any]], names: Sequence[str], known: int, k: int) -> Array:
    """[1, names, K, K] from some names' paths and tables of `known` classes. The others get the mean table."""
    spec = ParameterSpec((known, known), "simplex", 0)
    present = np.array([name in given for name in names])
    entries = [given[name] for name in names if name in given]
    parsed = np.concatenate([parse_parameter(path, spec, table) for path, table in entries])
    tables = np.tile(0.9 * np.eye(k) + 0.1 / k, (len(names), 1, 1))
    tables[:, :known] = simplex.with_new_levels(parsed.mean(axis=0), k)
    tables[present, :known] = simplex.with_new_levels(parsed, k)
    return tables[None]


def _listed(variable: Variable, chosen: Array) -> str:
    names = [repr((variable.levels or ())[index]) for index in np.flatnonzero(chosen)[:LISTED]]
    return ", ".join(names) + (", …" if chosen.sum() > LISTED else "")
