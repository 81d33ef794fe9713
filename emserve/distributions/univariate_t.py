"""Student-t columns, whose heavy tails keep a stray value from taking a class of its own."""

from dataclasses import replace

import numpy as np
from scipy.special import ndtri, stdtr

from emserve.distributions.column import ColumnGroup
from emserve.distributions.distinct_cells import DistinctCells
from emserve.distributions.location_scale import LocationScale, location_scale_derivatives
from emserve.distributions.newton_columns import Derivatives
from emserve.distributions.student_t import DF, MAX_DF, MIN_DF, START_DF
from emserve.em.data import Rows
from emserve.errors import Notice
from emserve.numerics import special
from emserve.numerics.arrays import LOG_2PI, Array, Parameters, Statistics, standardized


class StudentT(LocationScale):
    fields = ("location", "scale", DF)
    real_fields = ("location",)

    def __init__(self, group: ColumnGroup) -> None:
        super().__init__(group)
        self.bounds[:, :, 2] = np.log([[MIN_DF], [MAX_DF]])
        # Starting values come from the quartiles, as one stray value can set the mean and the variance.
        lower, self.medians, upper = np.array(
            [np.quantile(variable.quantiles, [0.25, 0.5, 0.75]) for variable in self.variables]
        ).T
        self.spreads = np.where(upper > lower, (upper - lower) / (2 * ndtri(0.75)), self.scales)
        self.specs["location"] = replace(self.specs["location"], scale=self.spreads)
        self.specs[DF] = replace(self.specs[DF], identifies=False)

    def scale_range(self) -> Array:
        return np.stack([np.sqrt(self.floors), np.full(self.shape[1], np.inf)])

    def evaluate(self, parameters: Parameters, cells: DistinctCells) -> tuple[Array, Derivatives]:
        a = parameters[DF] / 2
        log_ratio = np.log1p(0.5 / a)
        constant = (
            special.log_constant(a)
            - special.log_constant(a + 0.5)
            + (a + 0.5) * log_ratio
            - (1 + LOG_2PI) / 2
        )
        df = cells.spread(parameters[DF])
        z = (cells.values - cells.spread(parameters["location"])) / cells.spread(parameters["scale"])
        squares = z * z
        logs = np.log1p(squares / df)

        def derivatives() -> tuple[list[Array], list[Array]]:
            inverse = 1 / (df + squares)
            share, pull = squares * inverse, (df + 1) * inverse
            first, second = location_scale_derivatives(z, -pull * z, pull * (2 * share - 1))
            # In log ν. The constant's derivatives are the same in every row.
            (slope, bend), (next_slope, next_bend) = map(special.log_constant_derivatives, (a, a + 0.5))
            constant_first = a * (slope - next_slope + log_ratio) - 0.5
            constant_second = constant_first + a * a * (bend - next_bend) + 0.25 / (a + 0.5)
            own = ((df + 1) * share - df * logs) / 2
            mixed = df * inverse * (share - inverse) * z
            own_second = df * (share * (2 - pull) - logs) / 2
            return [*first, own + cells.spread(constant_first)], [
                *second[:2],
                mixed,
                second[2],
                mixed * z,
                own_second + cells.spread(constant_second),
            ]

        return cells.spread(constant - np.log(parameters["scale"])) - (df + 1) / 2 * logs, derivatives

    def embed(self, rows: Rows) -> Array:
        return standardized(np.arcsinh((self.cells(rows) - self.medians[:, None]) / self.spreads[:, None]))

    def pooled_estimate(self) -> Parameters:
        values = (self.medians, self.spreads, np.array(START_DF))
        return self.project({f: self.for_all(value) for f, value in zip(self.fields, values, strict=True)})

    def diagnose(self, statistics: Statistics, parameters: Parameters) -> list[Notice]:
        heaviest = self.on_bounds(self.coordinates(parameters))[0][0, ..., 2] & (not self.fixed)
        return super().diagnose(statistics, parameters) + [
            Notice(
                "parameter_on_boundary",
                f"Component {k} has the fewest degrees of freedom allowed, {MIN_DF:g}, in {named}, and its rows "
                "ask for heavier tails still. Look for codes that mean missing, or use more components.",
            )
            for k, named in self.group.flagged(heaviest)
        ]

    def component_means(self, parameters: Parameters) -> Array:
        return parameters["location"][0]

    def class_means(self, parameters: Parameters) -> Array:
        return np.where(parameters[DF][0] > 1, parameters["location"][0], np.nan)

    def cdf(self, parameters: Parameters, column: int, values: Array) -> Array:
        locations, scales, df = self.fields_of(parameters, column)
        return stdtr(df, (values - locations) / scales)

    def sample(self, parameters: Parameters, components: Array, rng: np.random.Generator) -> Array:
        locations, scales, df = self.fields_by_row(parameters, components)
        return locations + scales * rng.standard_t(df)
