"""The mixtures of a fleet as arrays, so that one call scores complete rows of any of them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import cast

import numpy as np
import pyarrow as pa
from pydantic_core import from_json, to_json

from emserve.blocks.partition import Part
from emserve.distributions.gaussian.distribution import MultivariateNormal
from emserve.documents.groups import Group, Stored
from emserve.documents.model import ModelDocument
from emserve.em.data import Rows
from emserve.families.mixture import Mixture
from emserve.numerics import arrays, linalg
from emserve.numerics.arrays import LOG_2PI, Array, Fields, Parameters, normalize
from emserve.prediction.batches import BlockResult
from emserve.prediction.calibration import SURPRISE_LOG_SHARES, p_values_of
from emserve.prediction.columns import column_of
from emserve.prediction.constants import ConstantChanges
from emserve.prediction.groups.routing import naming_rows
from emserve.prediction.model import FittedModel
from emserve.tables.table import Table

ROWS_AT_ONCE = 2**12


class _Normals:
    """Gaussian mixtures of any sizes and structures, with all that needs no row worked out once."""

    def __init__(self, pooled: ModelDocument, documents: Sequence[Stored], k: int) -> None:
        d = len(pooled.layout.variables)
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

    def log_joints(self, rows: Rows, places: Array) -> Array:
        """[n, K] of each row under the model at its place."""
        deviations = rows.values.T[:, None] - self._means[places]
        whitened = np.einsum("nkij,nkj->nki", self._whitening[places], deviations)
        return np.asarray(self._offsets[places] - np.einsum("nki,nki->nk", whitened, whitened) / 2)


class _Mixtures:
    """Other mixtures. The models of one size and structure share a family, and each row is a data set of its own."""

    def __init__(self, pooled: ModelDocument, documents: Sequence[Stored], k: int) -> None:
        self._k = k
        members: dict[bytes, list[int]] = {}
        for place, document in enumerate(documents):
            members.setdefault(to_json(document["model"]), []).append(place)
        self._kinds, self._ranks = np.zeros((2, len(documents)), dtype=int)
        self._models: list[tuple[Mixture, Parameters]] = []
        for kind, places in enumerate(members.values()):
            self._kinds[places] = kind
            self._ranks[places] = np.arange(len(places))
            spec = replace(pooled, model=pooled.model | documents[places[0]]["model"]).spec
            family = cast(Mixture, spec.build(pooled.layout))
            parameters = [family.parse(documents[place]["parameters"]) for place in places]
            self._models.append((family, arrays.join(parameters)))

    def log_joints(self, rows: Rows, places: Array) -> Array:
        """[n, K]. NaN for a row that lacks a cell or has a new level, and where each row would take a call."""
        found = np.full((len(rows), self._k), np.nan)
        kinds = np.where(np.isfinite(rows.values).all(axis=0), self._kinds[places], -1)
        for kind in np.unique(kinds[kinds >= 0]).tolist():
            (family, by_rank) = self._models[kind]
            own = np.flatnonzero(kinds == kind)
            parameters = arrays.take(by_rank, self._ranks[places[own]])
            densities = family.row_factor.many_densities(rows.select(own), len(own))
            if not densities.takes_turns:
                scores, _ = densities.at(parameters, np.arange(len(own))).of_span(slice(None))
                found[own, : family.n_components] = scores[..., 0]
        return found


class Stack:
    """It holds the groups whose `p_value` is read from one curve, as a batch gives it, if each is a plain mixture."""

    def __init__(self, pooled: FittedModel, groups: Sequence[Group]) -> None:
        self._pooled = pooled
        documents, curves, positions = [], [], []
        for position, group in enumerate(groups if _is_plain(pooled) else ()):
            if group.document and "held_out_surprises" in group.document:
                document = from_json(group.document)
                if curve := (document.get("calibration") or {}).get("held_out_surprises"):
                    documents.append({name: document[name] for name in ("model", "parameters")})
                    curves.append(curve)
                    positions.append(position)
        self._places = np.full(len(groups) + 1, -1)  # by model. The last is the pooled one
        self._places[positions] = np.arange(len(positions))
        self._sizes = np.array([groups[position].n_components for position in positions])
        self._curves = np.array(curves)
        if documents:
            emission = cast(Mixture, pooled.predictor.family).emission
            kind = _Normals if type(emission) is MultivariateNormal else _Mixtures
            self._models = kind(pooled.document, documents, int(self._sizes.max()))

    def score(self, part: Part, whole: Table, numbers: Array) -> Iterator[tuple[Array, pa.Table]]:
        """Those of the part's rows that it can score, by their places there, and their predictions."""
        places = self._places[numbers]
        if not len(rows := np.flatnonzero(places >= 0)):
            return
        if len(rows) < len(places):
            part, places = Part(part.cells.take(rows), part.rows[rows]), places[rows]
        table, pooled, done = part.table(whole), self._pooled, 0

        def of_block(block: Rows) -> BlockResult:
            nonlocal done
            own = places[done : (done := done + len(block))]
            spans = [slice(first, first + ROWS_AT_ONCE) for first in range(0, len(block), ROWS_AT_ONCE)]
            found = [self._fields(block.select(span), own[span]) for span in spans]
            return BlockResult(
                {name: np.concatenate([each[name] for each in found]) for name in found[0]}, {}
            )

        constants = ConstantChanges(pooled.profile, pooled.layout, table)
        with naming_rows(part):
            for span, fields in pooled.scoring(table, None).apply(of_block):
                is_plain = np.isfinite(fields["log_density"])  # it has every cell, and none overflows
                if changes := constants.in_rows(span):
                    is_plain &= ~changes.surprises.any(axis=0)
                if is_plain.any():
                    fields = {name: value[is_plain] for name, value in fields.items()}
                    yield rows[span][is_plain], self._table(fields, places[span][is_plain])

    def _fields(self, rows: Rows, places: Array) -> Fields:
        scores = self._models.log_joints(rows, places).T.copy()[None]
        is_own = np.arange(scores.shape[1])[:, None] < self._sizes[places]
        totals, (log_density,) = normalize(scores, is_own)
        if rows.log_jacobian is not None:
            log_density += rows.log_jacobian
        return {
            "probabilities": (scores[0] / totals).T,
            "log_density": log_density,
            "p_value": p_values_of(_log_shares(self._curves[places], -log_density)),
        }

    def _table(self, fields: Fields, places: Array) -> pa.Table:
        labels = fields["probabilities"].argmax(axis=1)
        columns = {"label": pa.array(labels)}
        if classes := self._pooled.document.classes:
            named = pa.array(labels, mask=self._sizes[places] != len(classes))
            columns["class"] = pa.array(classes, pa.string()).take(named)
        return pa.table(columns | {name: column_of(value) for name, value in fields.items()})


def _is_plain(model: FittedModel) -> bool:
    """Whether a prediction is no more than a row's posterior and density, from its modelled cells alone."""
    layout = model.layout
    has_others = layout.is_regression or layout.covariates or layout.label_column
    return type(model.predictor.family) is Mixture and not has_others


def _log_shares(curves: Array, surprises: Array) -> Array:
    """`Survival.log_share` of each row [n] on its own curve [n, knots]."""
    above = np.clip((curves <= surprises[:, None]).sum(axis=1), 1, curves.shape[1] - 1)
    rows = np.arange(len(curves))
    low, high = curves[rows, above - 1], curves[rows, above]
    way = np.clip(np.nan_to_num((surprises - low) / (high - low)), 0, 1)
    return SURPRISE_LOG_SHARES[above - 1] + way * np.diff(SURPRISE_LOG_SHARES)[above - 1]
