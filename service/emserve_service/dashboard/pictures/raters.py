"""Dawid–Skene: how each rater votes, given the truth."""

from dataclasses import replace

import numpy as np

from emserve_service.dashboard import charts
from emserve_service.dashboard.pictures.scene import Picture, Scene
from emserve_service.dashboard.wording import shorten

RATERS_AT_ONCE, MOST_CLASSES = 6, 24


def draw(scene: Scene) -> Picture:
    confusions, classes = scene.parameters["confusions"], scene.names[:MOST_CLASSES]
    drawn = []
    for rater in list(confusions)[scene.pick_page("Raters", len(confusions), RATERS_AT_ONCE)]:
        matrix = np.array(confusions[rater])
        accuracy = matrix.diagonal() @ scene.parameters["weights"]
        title = f"Rater {shorten(rater, 30)}: {accuracy:.0%} right"
        shown = matrix[: len(classes), : len(classes)]
        chart = charts.heatmap(title, shown, ("True class", classes), ("Vote", classes))
        drawn.append(replace(chart, is_small=len(classes) <= 5))
    caption = "Each row is how a rater votes on items of one class. A perfect rater has only the diagonal."
    if len(scene.names) > MOST_CLASSES:
        caption += f" These are the first {MOST_CLASSES} classes."
    return Picture(drawn, caption)
