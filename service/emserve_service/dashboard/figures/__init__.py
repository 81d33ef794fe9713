"""A model drawn over its data. A family that has no figure of its own gets the sample, coloured by label."""

from collections.abc import Callable

from emserve_service.dashboard.figures import (
    classes,
    counts,
    effects,
    factors,
    items,
    raters,
    regression,
    scatter,
    series,
)
from emserve_service.dashboard.figures.context import Figure, PlotContext

_FIGURES: dict[str, Callable[[PlotContext], Figure]] = {
    "latent_class": classes.draw,
    "regression_mixture": regression.draw,
    "hmm": series.draw_states,
    "state_space": series.draw_smoothed,
    "factor_analysis": factors.draw,
    "item_response": items.draw,
    "multinomial_mixture": counts.draw,
    "dawid_skene": raters.draw,
}


def draw(context: PlotContext) -> Figure:
    figure = _FIGURES.get(context.model["family"], scatter.draw)(context)
    if context.model.get("membership_columns"):
        return figure.plus(*effects.membership_chart(context))
    return figure
