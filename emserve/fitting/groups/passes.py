"""Runs of one candidate for many groups. Every step is that of em/, and each group has its own prior or memory."""

from collections.abc import Callable, Sequence

import numpy as np

from emserve.em import iteration
from emserve.em.convergence import EMOptions
from emserve.em.data import Rows
from emserve.em.generalized import e_step_function
from emserve.em.parameters import unflatten
from emserve.em.prior import Prior, PriorKind
from emserve.em.state import RunBatch, Stop, TraceRows
from emserve.fitting.groups.members import Member
from emserve.model.family import Family
from emserve.model.many_passes import ManyPasses
from emserve.model.priors import prior_for
from emserve.model.retaining import Retaining, retaining
from emserve.model.selection import Candidate
from emserve.numerics import arrays, cancellation
from emserve.numerics.arrays import Array, Parameters, Sums


class GroupPasses:
    """A group is known by its place in `members`. `groups` [S] are those of the runs, in ascending order."""

    def __init__(
        self,
        members: Sequence[Member],
        candidates: Sequence[Candidate],
        prior: PriorKind | None,
        many: ManyPasses | None = None,
    ) -> None:
        """Each member has a candidate, and all have one M-step. `many` may have other rows than the members' own."""
        self.members = members
        self.candidates = candidates
        self.prior = prior
        families = [each.family(candidate) for each, candidate in zip(members, candidates, strict=True)]
        self.many = many or families[0].many_passes(families, [each.rows for each in members])
        self.specs = families[0].specs
        self.defers_q = families[0].defers_q
        totals = [each.totals for each in members]
        self._totals = {name: np.array([each[name] for each in totals]) for name in totals[0]}
        memories = [each.earlier.retained.memory for each in members if each.earlier]
        self._model = members[0].plan.build(candidates[0]) if prior or memories else families[0]
        if memories:
            self._earlier_statistics = arrays.join([each.statistics.arrays() for each in memories])
            self._earlier_entropies = np.array([each.entropy for each in memories])
            self._model = retaining(self._model, self._earlier_statistics, self._earlier_entropies)
        if prior:
            self._model.use_prior(self._prior_of(members[0]))
            self._prior_constants = arrays.join(list(map(self._constants_of, members, candidates)))

    def of_folds(self, rows: Sequence[Rows]) -> "GroupPasses":
        """With as many versions of each group's rows in turn, each as a group of its own."""
        places = np.arange(len(self.members)).repeat(len(rows) // len(self.members)).tolist()
        members = [self.members[place] for place in places]
        return GroupPasses(
            members, [self.candidates[place] for place in places], self.prior, self.many.of_folds(rows)
        )

    def _prior_of(self, member: Member) -> Prior:
        assert self.prior is not None
        if (key := (self.prior, self._model.n_components)) not in member.priors:
            member.priors[key] = prior_for(self._model, self.prior, member.rows)
        return member.priors[key]

    def _constants_of(self, member: Member, candidate: Candidate) -> dict[str, Array]:
        if (key := (self.prior, candidate)) not in member.priors:
            self._model.use_prior(self._prior_of(member))
            member.priors[key] = self._model.prior_constants()
        return member.priors[key]

    def model(self, groups: Array) -> Family:
        """Until the next call, it serves runs of these groups."""
        if self.prior:
            self._model.use_prior_constants(arrays.take(self._prior_constants, groups))
        if isinstance(self._model, Retaining):
            self._model.earlier_statistics = arrays.take(self._earlier_statistics, groups)
            self._model.earlier_entropy = self._earlier_entropies[groups]
        return self._model

    # `e_step_function` calls these two as it would a model's, with the runs' groups in place of a block.

    def prepare(self, parameters: Parameters) -> Parameters:
        return parameters

    def e_step(self, parameters: Parameters, groups: Array) -> Sums:
        return self.many.e_step(parameters, groups)

    def sums(self, theta: Array, groups: Array, posterior_theta: Array | None = None) -> Sums:
        cancellation.check()
        found = e_step_function(self, theta, posterior_theta)(groups)  # type: ignore[arg-type]
        return found | arrays.take(self._totals, groups)

    def rough_sums(self, theta: Array, groups: Array) -> tuple[Sums, Array]:
        """Good enough to rank starts. Also gives the most that rounding may add to each log-likelihood."""
        sums = self.many.rough_e_step(unflatten(self.specs, theta), groups) | arrays.take(
            self._totals, groups
        )
        return sums, self.many.rough_rounding * sums["size"]

    def run_to_end(
        self,
        options: EMOptions,
        theta: Array,
        groups: Array,
        is_settled: Callable[[RunBatch], Array] | None = None,
    ) -> tuple[RunBatch, list[TraceRows]]:
        """Runs from θ [S, P], with each step checked against the bound. A run's number is its place there."""
        runs: RunBatch = RunBatch.starting_at(theta, np.arange(len(theta)))
        finished = []
        steps = []
        while len(runs):
            owners = groups[runs.number]
            sums = self.sums(runs.proposal.theta, owners, runs.proposal.posterior_theta)
            runs, rows = iteration.advance(self.model(owners), options, runs, sums)
            steps.append(rows)
            # A run whose extrapolations are all refused makes passes without iterations.
            runs = runs.stopped(Stop.MAX_ITER, runs.passes >= 4 * options.max_iter)
            if is_settled:
                runs = runs.stopped(Stop.PRUNED, is_settled(runs))
            if (has_ended := runs.stop != Stop.RUNNING).any():
                finished.append(runs.take(has_ended))
                runs = runs.take(~has_ended)
        runs = RunBatch.joined(finished)
        return runs.take(np.argsort(runs.number)), steps
