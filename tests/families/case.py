"""A small problem on which a family goes through the conformance suite."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class Case:
    name: str
    model: dict  # with one number of components and one structure
    data: Callable  # rng → dict of columns: a few hundred rows with one clear optimum, in several units
    options: dict = field(default_factory=dict)  # `init` and `fixed`, where the model needs them
    # (fitted, n) → n fresh rows from the fitted model, for a family that /sample cannot serve alone.
    simulate: Callable | None = None
    # parameters → arrays that the data determines, for a family whose parameters have a free basis.
    identified: Callable | None = None
    recovery_rows: int = 20_000
    recovery_tolerance: float = 0.1  # in the coordinates of `to_unconstrained`, or of `identified`
    can_bootstrap: bool = True

    def columns(self):
        return self.data(np.random.default_rng(0))


def with_missing(rng, columns, share=0.15, names=None):
    """The columns, with a share of the cells of the named ones (default: all) made missing."""
    incomplete = dict(columns)
    for name in names or columns:
        incomplete[name] = [
            None if rng.random() < share else cell for cell in np.asarray(columns[name]).tolist()
        ]
    return incomplete


def all_cases():
    modules = sorted(path.stem for path in (Path(__file__).parent / "cases").glob("*.py"))
    return [
        case for name in modules for case in importlib.import_module(f"tests.families.cases.{name}").CASES
    ]
