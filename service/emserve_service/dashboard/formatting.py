"""Numbers, times and names as the pages write them."""

from collections.abc import Sequence
from datetime import UTC, datetime
from math import isfinite
from typing import Any

from sqlalchemy import Row

from emserve.distributions.gaussian.covariance_structures import Structure
from emserve.families.registry import FAMILIES

NOTHING = "–"
DIGITS, MOST_DIGITS = 4, 8
NEGLIGIBLE = 1e-6  # the engine keeps probabilities and rates just above 0
LONGEST_NAME = 300  # characters. Names are wrapped, and only beyond this are they cut
# These names are fixed by the API. Pages use the standard terms.
_TERMS = {"climbing": "Running EM", "heap_of_values": "Point mass"}


def number(value: Any, digits: int = DIGITS) -> str:
    """At least `digits` significant figures, and all those before the point. Text stays as it is."""
    if value is None or isinstance(value, str):
        return NOTHING if value is None else value
    comma = "," if abs(value) >= 10_000 else ""  # four digits may be a year
    if isinstance(value, int) or value == 0:
        text = f"{int(value):{comma}}"
    elif 1e-3 <= abs(value) < 1e15:
        exponent = int(f"{value:.{digits - 1}e}".partition("e")[2])  # once rounded: 0.99999 is 1.000
        text = f"{value:{comma}.{max(digits - 1 - exponent, 0)}f}"
    else:
        text = f"{value:.{digits - 2}e}"
    return text.replace("-", "−")


def numbers(values: Sequence[Any]) -> list[str]:
    """Values that are read side by side, with enough digits to tell them apart."""

    def written(digits: int) -> list[str]:
        return [number(value, digits) for value in values]

    n_distinct = len(set(written(MOST_DIGITS)))
    return next(
        texts for texts in map(written, range(DIGITS, MOST_DIGITS + 1)) if len(set(texts)) >= n_distinct
    )


def probabilities(values: Sequence[float | None]) -> list[str]:
    return [number(0 if value and value < NEGLIGIBLE else value) for value in values]


def amounts(values: Sequence[Any]) -> list[str]:
    """`numbers` that may be probabilities or rates. One that is negligible beside both 1 and the largest is 0."""
    largest = max((abs(value) for value in values if isinstance(value, float)), default=0)
    tiny = NEGLIGIBLE * min(largest, 1)
    return numbers([0 if isinstance(value, float) and abs(value) < tiny else value for value in values])


def score(value: float | None) -> str:
    """Log-likelihoods and criteria matter by their differences, so they keep two decimals at any size."""
    return NOTHING if value is None else f"{value:,.2f}".replace("-", "−")


def percent(share: float | None) -> str:
    return NOTHING if share is None else f"{share:.1%}"


def p_value(value: float | None) -> str:
    return NOTHING if value is None else "< 0.001" if value < 0.001 else f"{value:.3f}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun if count == 1 else plural(noun)}"


def plural(noun: str) -> str:
    return noun + ("es" if noun.endswith("s") else "s")


def finite(value: float | None) -> float | None:
    """For a number from an array, in which NaN stands for none."""
    return float(value) if value is not None and isfinite(value) else None


def shorten(text: str, width: int = LONGEST_NAME) -> str:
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
    return FAMILIES[family].title


def component_noun(family: str) -> str:
    return FAMILIES[family].component_noun


def component_names(model: dict[str, Any], classes: list[str | None] | None) -> list[str]:
    names: Sequence[str | None] = classes or FAMILIES[model["family"]].component_labels(model)
    names = names or [None] * model.get("n_components", 0)
    noun = component_noun(model["family"]).capitalize()
    return [f"{noun} {k}" if name is None else name for k, name in enumerate(names)]


def has_mass_at_zero(model: dict[str, Any], column: str) -> bool:
    """Whether a column has a probability at 0, and a density elsewhere."""
    return bool((model.get("distributions") or {}).get(column) == "zero_inflated_lognormal")


def structure_of(model: dict[str, Any]) -> str | None:
    structure = model.get("covariance")
    return structure if isinstance(structure, str) and structure != "auto" else None


def describe_structure(name: str | None) -> str:
    """Such as "axis-aligned ellipsoids of varying volume and shape" for VVI."""
    if name is None:
        return ""
    code = Structure.named(name).code
    body = "spheres" if code[1] == "I" else "axis-aligned ellipsoids" if code[2] == "I" else "ellipsoids"
    clauses = []
    for letter, adjective in (("E", "equal"), ("V", "varying")):
        aspects = [
            a for a, each in zip(("volume", "shape", "orientation"), code, strict=True) if each == letter
        ]
        if aspects:
            clauses.append(
                f"{adjective} {', '.join(aspects[:-1])}{' and ' * (len(aspects) > 1)}{aspects[-1]}"
            )
    return f"{body} of {', but '.join(clauses)}"


def model_shape(model: dict[str, Any]) -> str:
    """Such as "3 components, VEV". What is still to be chosen is left out."""
    size = model.get("n_components")
    count = counted(size, component_noun(model["family"])) if isinstance(size, int) else None
    words = FAMILIES[model["family"]].structure_words(model)
    return ", ".join(filter(None, [count, structure_of(model), model.get("distribution"), *words]))
