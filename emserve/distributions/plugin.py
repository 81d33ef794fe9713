"""The public base class of a distribution of one's own."""

from collections.abc import Callable
from typing import Any, ClassVar


class Distribution:
    """A distribution of one number, for the columns of `latent_class` and `hmm`.

    Give it a `name`, its `parameters` and a `log_density`, and announce the class under the entry point group
    `emserve.distributions`. Parameters arrive as keyword arguments: arrays that broadcast with `x`.

    These methods are optional:

    - `mean(**parameters)`, for summaries, imputation and forecasts.
    - `cdf(x, **parameters)`, for a forecast's intervals.
    - `sample(rng, **parameters)`, one draw for each entry of the parameters.
    - `guess(x)`, a dict of rough parameters for the values `x`.
    - `statistics(x)`, a list of sufficient statistics shaped like `x`, with `estimate(*their_means)`, a dict of
      the maximum likelihood parameters. Together they are a closed-form M-step, in place of Newton's method.
    """

    name: ClassVar[str]
    parameters: ClassVar[dict[str, str]]
    """Each one's range: "real", "positive" or "probability"."""
    support: ClassVar[str] = "real"
    """Or "positive", "nonnegative", "count" or "binary". A cell outside it is refused, by its row."""
    log_density: Callable[..., Any]
    """`log_density(x, **parameters)`, with all its constants. NaN or −inf means that x is impossible."""
