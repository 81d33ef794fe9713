"""Numbers, times and names as the pages write them."""

import math
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import Row

NOTHING = "–"
_FAMILY_TITLES = {
    "student_t_mixture": "Student-t mixture",
    "hmm": "Hidden Markov model",
    "dawid_skene": "Dawid–Skene",
}
# These names are fixed by the API. Pages use the standard terms.
_TERMS = {"climbing": "Running EM", "heap_of_values": "Point mass"}
_COMPONENT_NOUNS = {
    "latent_class": "class",
    "dawid_skene": "class",
    "hmm": "state",
    "factor_analysis": "factor",
    "state_space": "state variable",
}


def number(value: Any, digits: int = 4) -> str:
    """At least `digits` significant figures, and all those before the point. Text stays as it is."""
    if value is None or isinstance(value, str):
        return NOTHING if value is None else value
    if isinstance(value, int) or value == 0:
        text = f"{int(value):,}"
    elif 1e-3 <= abs(value) < 1e15:
        text = f"{value:,.{max(digits - 1 - math.floor(math.log10(abs(value))), 0)}f}"
    else:
        text = f"{value:.{digits - 2}e}"
    return text.replace("-", "−")


def score(value: float | None) -> str:
    """Log-likelihoods and criteria matter by their differences, so they keep two decimals at any size."""
    return NOTHING if value is None else f"{value:,.2f}".replace("-", "−")


def percent(share: float | None) -> str:
    return NOTHING if share is None else f"{share:.1%}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"


def shorten(text: str, width: int) -> str:
    """Cut in the middle: long names tend to differ at their ends."""
    return text if len(text) <= width else f"{text[: width // 2]}…{text[1 - (width + 1) // 2 :]}"


def span(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.{2 if seconds < 1 else 1}f} s"
    minutes, seconds = divmod(int(seconds), 60)
    return f"{minutes} min {seconds} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def duration(fit: Row[Any]) -> str:
    if fit.started_at is None:
        return NOTHING
    return span(max(((fit.finished_at or datetime.now(UTC)) - fit.started_at).total_seconds(), 0))


def ago(time: datetime) -> str:
    minutes = int((datetime.now(UTC) - time).total_seconds() // 60)
    if minutes < 60:
        return f"{minutes} min ago" if minutes > 0 else "just now"
    return f"{minutes // 60} h ago" if minutes < 24 * 60 else f"{time:%Y-%m-%d}"


def humanize(name: str) -> str:
    return _TERMS.get(name) or name.replace("_", " ").capitalize()


def family_title(family: str) -> str:
    return _FAMILY_TITLES.get(family) or humanize(family)


def component_noun(family: str) -> str:
    return _COMPONENT_NOUNS.get(family, "component")


def component_name(family: str, k: int, name: str | None = None) -> str:
    return f"{component_noun(family).capitalize()} {k}" if name is None else name


def structure_of(model: dict[str, Any]) -> str | None:
    structure = model.get("covariance")
    return structure if isinstance(structure, str) and structure != "auto" else None


def model_shape(model: dict[str, Any]) -> str:
    """Such as "3 components, VEV". What is still to be chosen is left out."""
    size = model.get("n_components")
    count = counted(size, component_noun(model["family"])) if isinstance(size, int) else None
    return ", ".join(filter(None, [count, structure_of(model), model.get("distribution")]))
