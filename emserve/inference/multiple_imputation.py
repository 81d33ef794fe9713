"""Several completed tables, each drawn under its own draw of the parameters, so that Rubin's rules apply."""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from math import isclose

import numpy as np
import pyarrow as pa

from emserve.blocks.joint import JointSource, joint_table
from emserve.blocks.partition import Part, Partition
from emserve.blocks.rows import open_source
from emserve.documents.model import ModelDocument
from emserve.errors import Conflict, InvalidRequest
from emserve.inference.parameter_draws import SAMPLED_ROWS, Estimate, parameter_draws
from emserve.limits import Limits
from emserve.model.family import Family
from emserve.model.joint.family import PARAMETERS, JointGroups
from emserve.numerics.arrays import Parameters
from emserve.prediction.continuation import Resume
from emserve.prediction.groups.model import GroupedModel, groups_of, model_of_group
from emserve.prediction.imputation import Draws, seed_of_group
from emserve.prediction.model import FittedModel
from emserve.specs.joint import build_joint, is_joint
from emserve.tables.table import Table

DRAW = "draw"
OTHER_SIZE = 0.1  # a share of the rows. Steps without a row may or may not have been counted
MOST_GAIN = 1.0  # in ℓ, that the training rows may still offer at the estimate
FEWEST_NEW_ROWS = 5  # for each parameter, if an update's rows are to stand for the earlier ones


def completed_tables(
    model: FittedModel,
    table: Table,
    resume: Resume,
    count: int,
    seed: int,
    training_table: Table | None,
    fixed: Sequence[str] = (),
    limits: Limits | None = None,
) -> pa.Table:
    """Stacked, and numbered by their first column. `fixed` is the fit's option.

    Without a `training_table`, `table` must be the training rows.
    """
    if DRAW in (*table.names, *model.columns):
        detail = f"The completed tables are numbered in a column {DRAW!r}, and the data has one. Rename it."
        raise InvalidRequest("invalid_request", detail, field="draws")
    is_known = training_table is not None
    training = table if training_table is None else training_table
    parameters = _Parameters(model, training, is_known, frozenset(fixed), limits, count, seed)
    stacked = model.impute(table, resume, Draws(count, seed, parameters.of_model))
    return stacked.add_column(0, DRAW, pa.array(np.arange(count).repeat(table.n_rows)))


class _Parameters:
    """The draws for each of a fit's models. `is_known` says that `table` is surely the training rows."""

    def __init__(
        self,
        model: FittedModel,
        table: Table,
        is_known: bool,
        fixed: frozenset[str],
        limits: Limits | None,
        count: int,
        seed: int,
    ) -> None:
        self._model = model
        self._table = table
        self._is_known = is_known
        self._fixed = fixed
        self._limits = limits
        self._count = count
        self._seed = seed

    def of_model(self, document: ModelDocument, group: str | None) -> tuple[Family, list[Parameters]]:
        """`group` is None for the model of all the rows."""
        try:
            if group is not None and is_joint(self._model.document.spec):
                family, drawn = self._of_all_groups
                (member,) = [each for each in family.members if each.name == group]
                return member.family, list(map(member.own, drawn))
            table = self._table if group is None else self._part(group).table(self._table)
            spec = document.spec
            layout = document.layout
            source = open_source(table, layout, spec.unit, training=True)
        except InvalidRequest as error:
            raise error if self._is_known or error.field == "draws" else _not_the_training_rows() from None
        own = spec.build_constrained(layout, self._fixed)
        return own, self._drawn(Estimate(spec, own, document.parameters, source, document.profile.n), group)

    @cached_property
    def _of_all_groups(self) -> tuple[JointGroups, list[Parameters]]:
        """Groups that share parameters are drawn as one model."""
        names = [group.name for group in groups_of(self._model) if group.document is not None]
        documents = {name: model_of_group(self._model, name).document for name in names}
        first = documents[names[0]]
        spec = first.spec.model_copy(update={"constraints": self._model.document.spec.constraints})
        family = build_joint(spec, first.layout, self._fixed, names)
        assert isinstance(family, JointGroups)
        parts = list(map(self._part, names))
        tables = [part.table(self._table) for part in parts]
        source = JointSource(tables, joint_table(parts, self._table), first.layout, spec.unit, None)
        exported = {PARAMETERS: {name: each.parameters for name, each in documents.items()}}
        n_rows = sum(each.profile.n for each in documents.values())
        return family, self._drawn(Estimate(spec, family, exported, source, n_rows), "")

    @cached_property
    def _by_group(self) -> tuple[dict[int, int], Partition]:
        """The number of each group's part, by the group's position; and the parts."""
        assert isinstance(self._model, GroupedModel)
        positions, parts = np.unique(self._model.positions_of_rows(self._table), return_inverse=True)
        numbers = {position: number for number, position in enumerate(positions.tolist())}
        return numbers, Partition(self._table, self._table.names, parts)

    def _part(self, group: str) -> Part:
        assert isinstance(self._model, GroupedModel)
        numbers, partition = self._by_group
        if (number := numbers.get(self._model.position_of(group))) is None:
            raise _not_the_training_rows()
        return partition.part(number)

    @np.errstate(all="ignore")
    def _drawn(self, estimate: Estimate, group: str | None) -> list[Parameters]:
        if not self._is_known:
            if not isclose(_weight_of_source(estimate), estimate.n_rows, rel_tol=OTHER_SIZE):
                raise _not_the_training_rows()
        else:
            _require_enough_new_rows(estimate)
        draws = parameter_draws(estimate, self._limits)
        is_whole = estimate.source.n_rows <= estimate.n_sampled
        if is_whole and not self._is_known and draws.remaining_gain > MOST_GAIN:
            raise _not_the_training_rows()
        seeds = ([self._seed, seed_of_group(group), number] for number in range(self._count))
        return [draws.draw(np.random.default_rng(seed)) for seed in seeds]


def _weight_of_source(estimate: Estimate) -> float:
    edges = pairwise(estimate.source.edges(SAMPLED_ROWS).tolist())
    return sum(estimate.weight_of(estimate.source.rows(*each)) for each in edges)


def _require_enough_new_rows(estimate: Estimate) -> None:
    """An update's data set lacks the earlier rows. Too few new ones would make the draws too narrow."""
    n_rows = estimate.source.table.n_rows
    needed = FEWEST_NEW_ROWS * estimate.family.n_parameters
    if n_rows < needed and _weight_of_source(estimate) < estimate.n_rows / 2:
        detail = (
            f"This fit is an update, and its {n_rows:,} new rows cannot say how sure the parameters are. Draws need "
            f"{needed:,}. Update with more rows at once, or draw from a fit to all the rows."
        )
        raise Conflict("needs_training_rows", detail, field="draws")


def _not_the_training_rows() -> Conflict:
    detail = (
        "Draws need the training rows, which say how sure the parameters are. This model is without them, and the "
        "rows given are not the ones whose likelihood it maximises. Give the whole training table, or use a fit "
        "that has its data set."
    )
    return Conflict("needs_training_rows", detail, field="draws")
