"""From a model document of any released version to one of the present version. Nothing else knows the old ones."""

from collections.abc import Collection
from copy import deepcopy
from math import isfinite
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from emserve.documents.quantiles import averaged
from emserve.em.data import Rows
from emserve.families.registry import parse_model
from emserve.model.results import RowResults
from emserve.specs.layout import Layout

VERSION = 3
SAMPLED_ROWS = 20_000  # the most rows from which version 1 took its columns' means and scales

Stored = dict[str, Any]


def upgrade(stored: Stored) -> Stored:
    """Leaves its argument unchanged."""
    if stored["version"] == VERSION:
        return stored
    document = deepcopy(stored)
    for step in (_from_version_1, _from_version_2)[stored["version"] - 1 :]:
        step(document)
    return document | {"version": VERSION, "first_version": stored["version"]}


def upgraded_options(options: Stored, first_version: int) -> Stored:
    """A fit's options, as a refit inherits them. Before version 3, `calibrate` was false by default, not by choice."""
    if first_version < 3 and not options.get("calibrate"):
        return {name: value for name, value in options.items() if name != "calibrate"}
    return options


def _from_version_1(document: Stored) -> None:
    """Version 1 had no priors and no profile."""
    document["model"]["prior"] = "none"
    document["profile"] = None


def _from_version_2(document: Stored) -> None:
    if document["profile"] is None:  # also where version 2 finished a fit that version 1 had planned
        summary = document["summary"]
        total_size = sum(component["size"] for component in summary["components"])
        document["profile"] = profile_without_histograms(max(total_size, summary["n_rows"], 1))
    rename_unit_column(document)
    remove_cells(document)
    document.pop("density_quantiles", None)
    if "overall_mean" in document["summary"]:
        _correct_means(document)
    for variable in document["layout"]["variables"]:
        if variable.get("quantiles"):
            variable["quantiles"] = list(averaged(variable["quantiles"], variable["domain"]))
    if sequences := document["sequences"]:
        states = sequences["states"]
        sequences["states"] = {name.removeprefix("carried_"): value for name, value in states.items()}


def _correct_means(document: Stored) -> None:
    """Version 2's means were of the observed cells, which is biased where some were missing or censored."""
    summary = document["summary"]
    spec = parse_model(document["model"])
    layout = TypeAdapter(Layout).validate_python(document["layout"])
    censored = document["model"].get("event_columns", {})
    biased = {
        variable.name: place
        for place, variable in enumerate(layout.variables)
        if variable.name in summary["overall_mean"] and (variable.missing_share or variable.name in censored)
    }
    # These models' means depend on the rows, and a plug-in may not be installed.
    needs_rows = layout.is_regression or spec.family in ("state_space", "multinomial_mixture")
    if not biased or needs_rows or any(variable.package for variable in layout.variables):
        return
    family = spec.build(layout)
    components = summary["components"]
    shares = np.array([[component["share"] for component in components]])
    results = RowResults(
        probabilities=shares, noise_probability=1 - shares.sum(axis=1), log_density=np.zeros(1)
    )
    row = Rows(np.zeros((len(layout.variables), 1)), np.ones(1))
    with np.errstate(all="ignore"):
        sizes, totals = family.mean_sums(family.parse(document["parameters"]), row, results)
        means = np.vstack([totals.sum(axis=0) / sizes.sum(axis=0), totals / sizes])
    groups = [summary["overall_mean"], *(component["mean"] for component in components)]
    for stored, corrected in zip(groups, means.tolist(), strict=False):
        for name, place in biased.items():
            if stored[name] is not None:
                stored[name] = corrected[place] if isfinite(corrected[place]) else None


def profile_without_histograms(n: float) -> Stored:
    return {"n": n, "n_sampled": min(n, SAMPLED_ROWS), "columns": {}, "constants": {}}


def rename_unit_column(stored: Stored) -> None:
    """In the `layout` of a document or a plan of version 2, which had no groups."""
    stored["layout"]["unit_column"] = stored["layout"].pop("group_column")


def remove_cells(stored: Stored, also_used: Collection[str] = ()) -> None:
    """Take the training cells out of the `profile` of a document or a plan of version 2.

    That version kept the value of every constant column, and a document does not tell why the model lacks one.
    """
    used = {variable["name"] for variable in stored["layout"]["variables"]}.union(also_used)
    constants = stored["profile"]["constants"]
    stored["profile"]["constants"] = {
        name: constant
        for name, constant in constants.items()
        if name in used and constant["value"] not in ("true", "false")  # only numbers are watched
    }
    for histogram in stored["profile"]["columns"].values():
        values = histogram.pop("values")  # for a number, each bin's median
        if "edges" not in histogram:
            histogram["levels"] = values
