"""What a sequence model's one-step residuals say against it."""

from collections.abc import Iterator

import numpy as np

from emserve.errors import Notice
from emserve.numerics.arrays import Sums
from emserve.search.autocorrelation import autocorrelation
from emserve.search.family import Family
from emserve.tables.columns import quoted

STRONG = 0.3
STANDARD_ERRORS = 4.0  # by chance, an autocorrelation from n pairs of rows is about 1 / √n


def residual_warnings(family: Family, sums: Sums) -> Iterator[Notice]:
    """From the describing pass's sums. Only for models with states, which may be slicing a level."""
    if not family.has_classes or (lagged := sums.get("lagged_residuals")) is None:
        return
    correlations, n_pairs = np.nan_to_num(autocorrelation(lagged)[0]), lagged[0, 1]
    strengths = abs(correlations) * (correlations**2 * n_pairs > STANDARD_ERRORS**2)
    if strengths[place := strengths.argmax()] > STRONG:
        detail = (
            f"The one-step residuals of column {quoted(family.variables[place].name)} have an autocorrelation of "
            f"{correlations[place]:.2f}: a row depends on the one before it in a way that the states miss. They "
            "may only be slicing a drifting level, and forecast intervals will be wrong. Name the column in "
            "model.response_column and set or raise model.lags, or use the family 'state_space'. If the regimes "
            "are real, try more of them."
        )
        yield Notice("autocorrelated_residuals", detail)
