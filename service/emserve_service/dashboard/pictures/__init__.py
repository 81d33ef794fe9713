"""A model drawn over its data. A family that has no picture of its own gets the sample, coloured by label."""

from collections.abc import Callable

from emserve_service.dashboard.pictures import classes, clouds, factors, raters, regression, series
from emserve_service.dashboard.pictures.scene import Picture, Scene

_PICTURES: dict[str, Callable[[Scene], Picture]] = {
    "latent_class": classes.draw,
    "regression_mixture": regression.draw,
    "hmm": series.draw_states,
    "state_space": series.draw_smoothed,
    "factor_analysis": factors.draw,
    "dawid_skene": raters.draw,
}


def draw(scene: Scene) -> Picture:
    return _PICTURES.get(scene.model["family"], clouds.draw)(scene)
