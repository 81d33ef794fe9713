"""The form's words for the request's fields, and the API's messages in those words."""

import re

from emserve.distributions.registry import kind_names
from emserve.families.registry import FAMILIES
from emserve.file_options import FILE_OPTIONS
from emserve.schemas.requests import Options
from emserve_service.dashboard.formatting import humanize

LABELS = {
    "n_components": "Components (K)", "n_starts": "Starts", "bootstrap": "Bootstrap replicates",
    "max_iter": "Most iterations", "tol": "Tolerance", "max_seconds": "Time limit in seconds",
    "likelihood_ratio_test": "Likelihood ratio replicates", "membership_columns": "Covariates of membership",
    "transition_columns": "Covariates of transitions", "transforms": "Transform",
    "distributions": "Distribution", "event_columns": "Event seen", "kinds": "Kind",
    "missing": "Missing codes", "as_is": "Take the table as it is", "factors": "Confirmatory factors",
    "dummies": "Questions split into columns", "init": "Other options", "fixed": "Other options",
    "constraints.value": "Fixed at", "constraints.to": "State entered",
    "factors.key": "Factor", "dummies.key": "Question", "missing.value": "Codes", "polynomials.value": "Degree",
    "point_masses.value": "Values", "steps.value": "Width", "rounding.value": "Rounded",
}  # fmt: skip
HELP = {
    "n_components": "A number, several such as 2, 4, a range such as 2-5, or auto. The best by the criterion wins.",
    "seasons": "Periods such as 1d, 7d or 1y, numbers of steps such as 12, or none.",
    "covariance": "By default, full for one K, and otherwise the best of all.",
    "criterion": "Chooses among the candidates.",
    "seed": "The same seed gives the same result.",
    "max_iter": "For each run.",
    "noise_component": "A uniform component takes the rows that belong to no cluster.",
    "transforms": "With auto, the data chooses each column's scale. Any choice in the table of columns replaces this.",
    "polynomials": "Powers of a predictor or a covariate, up to a degree.",
    "interactions": "Products of two predictors, or of two covariates.",
    "point_masses": "Values that have a probability of their own, such as 0. By default, the data decides.",
    "steps": "The width of the interval that a cell stands for. By default, the data decides.",
    "rounding": "How a column with a step was rounded.",
    "missing": "Codes that count as missing, such as -99, 999. By default, those that the data makes plain.",
    "dummies": "The yes-or-no columns that are one question's levels. By default, those that the data makes plain.",
    "dependent_raters": 'Raters who share their errors, such as a, b, c. Write several sets as [["a", "b"], '
    '["c", "d"]], and independent raters as none. By default, the data decides.',
    "factors": "Each factor loads only on its own columns, and the factors correlate.",
    "constraints": "Fix a parameter at a value, or make it equal across components, groups or another axis. "
    "It goes by its name in the estimates, such as weights, means, probabilities, coefficients or loadings.",
    "bootstrap": "Gives standard errors and 95% intervals. 200 is usual.",
}

_FIELDS = dict.fromkeys(Options.model_fields, "options") | {
    name: "model" for spec in FAMILIES.values() for name in spec.model_fields
}
# Quoted text is matched first, so that users' names are left alone.
_QUOTED = r"""(?<!\w)(?:'[^']*'|"[^"]*")"""
_API_WORD = re.compile(
    _QUOTED
    + r"|\b(?:(?:model|options)\.([a-z_]+)|([a-z]+(?:_[a-z]+)+|(?<=and in )columns|[a-z]+(?==)))\b(=?)"
)
_JSON_PHRASES = {
    " to {}": " to none",
    " to []": " to none",
    " to null": " to none",
    " use null for ": " leave it empty for ",
}
_SENTENCE = re.compile(rf"(?:{_QUOTED}|.)+?(?:\.\s+(?=[A-Z])|$)", re.DOTALL)


def label_of(name: str) -> str:
    return LABELS.get(name) or humanize(name)


def in_plain_words(detail: str, columns_label: str = "Columns") -> str:
    """With each field, family and option for reading a file as the forms name it."""

    def reword(match: re.Match[str]) -> str:
        name = match[1] or match[2]
        if name in FILE_OPTIONS and not match[1]:
            return f"“{FILE_OPTIONS[name].label}”{' set to ' if match[3] else ''}"
        if match[3]:
            return match[0]
        if name in kind_names():
            return name.replace("_", " ")
        if name in FAMILIES:
            return f"“{FAMILIES[name].title}”"
        if name in _FIELDS:
            return f"“{columns_label if name == 'columns' else label_of(name)}”"
        return match[0]

    detail = _API_WORD.sub(reword, detail)
    for phrase, plain in _JSON_PHRASES.items():
        detail = detail.replace(phrase, plain)
    return detail


def fields_named(detail: str) -> list[str]:
    """Their paths in a request."""
    names = (match[1] or match[2] for match in _API_WORD.finditer(detail))
    return [f"{_FIELDS[name]}.{name}" for name in names if name in _FIELDS]


def without_advice(detail: str, field: str) -> str:
    """Without its last sentence, if that only says how to set `field`."""
    *before, last = _SENTENCE.findall(detail)
    return "".join(before).strip() if before and set(fields_named(last)) == {field} else detail
