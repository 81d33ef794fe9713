"""The models of a fleet as arrays, so that one call scores complete rows of any of them.

Whatever is out of the ordinary, such as a missing cell or a gap in time, is left to the group's own model.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
from pydantic_core import from_json, to_json

from emserve.blocks.partition import Part
from emserve.distributions.gaussian.distribution import MultivariateNormal
from emserve.documents.groups import Group, Stored
from emserve.documents.model import ModelDocument
from emserve.em.data import Rows
from emserve.families.mixture import Mixture
from emserve.model.family import Family
from emserve.model.results import RowResults
from emserve.numerics import arrays, cancellation, linalg
from emserve.numerics.arrays import LOG_2PI, Array, Fields, Parameters
from emserve.prediction.calibration import SURPRISE_LOG_SHARES, p_values_of
from emserve.prediction.columns import column_of
from emserve.prediction.constants import ConstantChanges
from emserve.prediction.groups.routing import naming_rows
from emserve.prediction.groups.stacked_states import StackedStates, Step, is_one_sequence
from emserve.prediction.groups.states import GroupStates
from emserve.prediction.model import FittedModel
from emserve.prediction.survival import Survivals
from emserve.tables.table import Table

ROWS_AT_ONCE = 2**12
# The fields of a layout that have no bearing on how a new row is encoded.
NOT_ENCODING = {"weight_scale", "nested_in", "unit_column", "single_sequence", "eigenvalues"}
UNCHANGED = {"values": [0, 1e300], "log_shares": [0, -1e300]}  # the curve of scores that are −log p already


class _Normals:
    """Gaussian mixtures of any sizes and structures, with all that needs no row worked out once."""

    def __init__(self, pooled: ModelDocument, documents: Sequence[Stored]) -> None:
        d = len(pooled.layout.variables)
        k = max(len(document["parameters"]["weights"]) for document in documents)
        self._means = np.zeros((len(documents), k, d))
        weights = np.zeros((len(documents), k))
        covariances = np.tile(np.eye(d), (len(documents), k, 1, 1))
        for place, own in enumerate(document["parameters"] for document in documents):
            size = len(own["weights"])
            weights[place, :size] = own["weights"]
            self._means[place, :size] = own["means"]
            covariances[place, :size] = own["covariances"] or linalg.from_diagonal(np.array(own["variances"]))
        self._means -= [variable.centre for variable in pooled.layout.variables]
        self._whitening, log_dets = linalg.whitening(covariances)
        with np.errstate(divide="ignore"):
            self._offsets = np.log(weights) - (d * LOG_2PI + log_dets) / 2

    def infer(self, rows: Rows, ranks: Array) -> RowResults | None:
        """Of each row under the model of its rank."""
        deviations = rows.values.T[:, None] - self._means[ranks]
        whitened = np.einsum("nkij,nkj->nki", self._whitening[ranks], deviations)
        return RowResults.of_log_joints(
            self._offsets[ranks] - np.einsum("nki,nki->nk", whitened, whitened) / 2
        )


class _Runs:
    """Any models of one size and structure, as runs of one family."""

    def __init__(self, pooled: ModelDocument, documents: Sequence[Stored]) -> None:
        self._family = replace(pooled, model=pooled.model | documents[0]["model"]).spec.build(pooled.layout)
        self._parameters: Parameters = arrays.join(
            [self._family.parse(each["parameters"]) for each in documents]
        )

    def infer(self, rows: Rows, ranks: Array) -> RowResults | None:
        return self._family.infer_each(arrays.take(self._parameters, ranks), rows)


class _Kind:
    """Groups that one call can score. Each is known by its rank among them."""

    def __init__(self, pooled: FittedModel, groups: Sequence[Group], documents: Sequence[Stored]) -> None:
        family = pooled.predictor.family
        self._classes = pooled.document.classes
        self._sizes = np.array([group.n_components for group in groups])
        self._models = (_Normals if _is_normal(family) else _Runs)(pooled.document, documents)
        first, second = zip(*(each["curves"] for each in documents), strict=True)
        self._rankings = Survivals.of_documents(first), Survivals.of_documents(second)
        self.states = StackedStates(pooled, groups, documents) if family.unit.is_ordered else None

    @np.errstate(all="ignore")
    def score(self, rows: Rows, ranks: Array, step: Step | None) -> tuple[Array, pa.Table] | None:
        """Which rows it could score, and their predictions."""
        cancellation.check()
        if step:
            rows = replace(rows, lengths=np.ones(len(rows), dtype=int), carried=step.carried)
        if (results := self._models.infer(rows, ranks)) is None:
            return None
        fields = results.by_row
        if rows.log_jacobian is not None:
            fields["log_density"] = results.log_density + rows.log_jacobian
        first, second = self._rankings
        log_p = second.log_shares(ranks, -first.log_shares(ranks, -fields["log_density"]))
        is_scored = np.isfinite(fields["log_density"])
        if step:
            log_p = step.finish(results.carried, log_p, is_scored)
        fields["p_value"] = p_values_of(log_p)
        return is_scored, self._table(arrays.take(fields, is_scored), ranks[is_scored])

    def _table(self, fields: Fields, ranks: Array) -> pa.Table:
        columns = {}
        if (labels := fields.pop("label", None)) is not None:
            columns["label"] = pa.array(labels)
            if classes := self._classes:
                named = pa.array(labels, mask=self._sizes[ranks] != len(classes))
                columns["class"] = pa.array(classes, pa.string()).take(named)
        return pa.table(columns | {name: column_of(value) for name, value in fields.items()})


class Stack:
    """It holds the groups that encode their rows as the pooled model does, as those of a batch do."""

    def __init__(self, pooled: FittedModel, groups: Sequence[Group]) -> None:
        self._pooled = pooled
        members: dict[bytes, dict[int, Stored]] = {}
        is_normal = _is_normal(pooled.predictor.family)
        for position, group in enumerate(groups if self._can_stack else ()):
            if group.document and (document := self._needed(from_json(group.document))):
                members.setdefault(b"" if is_normal else to_json(document["model"]), {})[position] = document
        # By model. The last is the pooled one.
        self._kind_of = np.full(len(groups) + 1, -1)
        self._rank_of = np.zeros(len(groups) + 1, dtype=int)
        self._kinds = []
        for number, documents in enumerate(members.values()):
            self._kind_of[list(documents)] = number
            self._rank_of[list(documents)] = np.arange(len(documents))
            self._kinds.append(_Kind(pooled, [groups[each] for each in documents], list(documents.values())))

    @property
    def _can_stack(self) -> bool:
        layout, predictor = self._pooled.layout, self._pooled.predictor
        # New rows may settle which of several time zones holds, and each group's state says what its own did.
        if layout.label_column or layout.covariates or len(layout.time_zones) > 1:
            return False
        return type(predictor.family).infer_each is not Family.infer_each

    def _needed(self, document: Stored) -> Stored | None:
        """What scoring takes from a group's document. None if the stack cannot hold the group."""
        calibration = document.get("calibration") or {}
        is_ordered = self._pooled.predictor.family.unit.is_ordered
        if document.get("layout", {}).keys() - NOT_ENCODING or (is_ordered and not is_one_sequence(document)):
            return None
        if knots := calibration.get("held_out_surprises"):
            curves = {"values": knots, "log_shares": SURPRISE_LOG_SHARES}, UNCHANGED
        elif calibration.get("simulated") and not is_ordered:
            curves = calibration["simulated"], calibration["held_out"][-1]
        else:
            return None
        profile = document.get("profile")
        if not profile or profile["constants"].keys() != self._pooled.profile.constants.keys():
            return None
        kept = {name: document.get(name) for name in ("model", "parameters", "sequences")}
        return kept | {"curves": curves, "n": profile["n"]}

    def score(
        self, part: Part, whole: Table, numbers: Array, states: GroupStates
    ) -> Iterator[tuple[Array, pa.Table]]:
        """Those of the part's rows that it can score, by their places there, and their predictions.

        In a sequence family, each of these groups has one row. Its state is then brought up to date.
        """
        pooled = self._pooled
        places = np.flatnonzero(self._kind_of[numbers] >= 0)
        if not len(places) or not all(map(whole.has, pooled.layout.time_columns)):
            return
        if len(places) < len(numbers):
            part = Part(part.cells.take(places), part.rows[places])
        table = part.table(whole)
        with naming_rows(part):
            scoring = pooled.scoring(table, None)
            rows = scoring.encoded()
        kinds = np.where(np.isfinite(rows.values).all(axis=0), self._kind_of[numbers[places]], -1)
        if changes := ConstantChanges(pooled.profile, pooled.layout, table).in_rows(slice(0, len(rows))):
            kinds[changes.surprises.any(axis=0)] = -1
        ranks = self._rank_of[numbers[places]]
        for number in np.unique(kinds[kinds >= 0]).tolist():
            kind = self._kinds[number]
            of_kind = np.flatnonzero(kinds == number)
            for own in np.split(of_kind, range(ROWS_AT_ONCE, len(of_kind), ROWS_AT_ONCE)):
                step = None
                if kind.states and scoring.unit_source:
                    if not (step := kind.states.step(states, ranks[own], scoring.unit_source, own)):
                        continue
                    own = step.units
                if (found := kind.score(rows.select(own), ranks[own], step)) and found[1].num_rows:
                    yield places[own[found[0]]], found[1]


def _is_normal(family: Family) -> bool:
    return type(family) is Mixture and type(family.emission) is MultivariateNormal
