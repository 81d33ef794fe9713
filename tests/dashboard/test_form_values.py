"""Between a request and the form's values, with no service."""

import pytest

from emserve.families.registry import FAMILIES
from emserve.schemas.requests import FitRequest
from emserve_service.dashboard.form.controls import controls
from emserve_service.dashboard.form.shapes import JSON_OPTIONS, PER_COLUMN, fields_of, shapes_of
from emserve_service.dashboard.form.values import request_from, values_of
from emserve_service.dashboard.form.wording import in_plain_words, without_advice

ODD = "a, b\r\n%20 ü"
# A value that is not the default, for every field of every family.
MODEL = {
    "weight_column": "w", "weight_type": "sampling", "prior": "none", "as_is": True, "group_column": "g",
    "kinds": {ODD: ["low", "high"], "unticked": "count"}, "missing": {ODD: [-99, "n, a", "7"], "x": []},
    "dummies": {"size": ["s", ODD]}, "label_column": "l", "columns": ["x", ODD], "n_components": [2, 4],
    "constraints": [
        {"parameter": "probabilities", "column": ODD, "component": [0, 1], "level": "1", "value": 0.0},
        {"parameter": "coefficients", "term": ["g[-1]", "g[-2]"], "equal_across": ["component", "group"]},
    ],
    "polynomials": {"x": 2}, "interactions": [["x", ODD]], "membership_columns": [ODD], "noise_component": 2.5,
    "transforms": {ODD: "log"}, "covariance": ["EII", "VVV"], "distributions": {"x": "weibull"},
    "point_masses": {"x": [0.0, 1.5]}, "steps": {}, "rounding": {"x": "up"},
    "event_columns": {"x": {"column": ODD, "event": "left us"}}, "dependent_columns": [["x", ODD]],
    "time_column": "t", "time_of_day_column": "h", "seasons": ["7d", 12], "distribution": "poisson",
    "shared_variance": True, "exposure_column": "e", "response_column": ODD, "subject_column": "s",
    "random_effects": ["intercept", "x^2"], "sequence_column": "s", "lags": 2, "transition_columns": ["x"],
    "components_per_state": 2, "item_column": "i", "rater_column": "r", "vote_column": "v", "noise": "isotropic",
    "rotation": "promax", "factors": {"speed, in all": [ODD, "x"]}, "trend": "damped", "harmonics": 3,
    "item_model": "rasch", "quadrature_points": 21, "time_zone": "Europe/Berlin",
    "dependent_raters": [["1", ODD], ["2"]],
}  # fmt: skip


@pytest.mark.parametrize("family", ["", *FAMILIES])
def test_every_field_has_a_control_and_comes_back_from_it(family):
    fields = fields_of(family, "model")
    model = {name: value for name, value in MODEL.items() if name in fields}
    asked = {"model": model | ({"family": family} if family else {}), "options": {"tol": 1e-4, "threads": 2}}
    values = values_of(asked, family)
    again = request_from(values, family, "ds_1")
    assert (again["model"], again["options"]) == (asked["model"], asked["options"])
    for part in ("model", "options"):
        drawn = {each.path.partition(".")[2] for each in controls(family, part, values, ["x", ODD])}
        assert drawn | {"columns", *PER_COLUMN, *JSON_OPTIONS} >= set(fields_of(family, part))


@pytest.mark.parametrize(
    ("family", "name", "text", "value"),
    [
        ("hmm", "n_components", "2, 4-6", [2, 4, 5, 6]),
        ("hmm", "n_components", "2 3", [2, 3]),
        ("state_space", "seasons", "12", [12]),
        ("state_space", "seasons", "1d, 7d", ["1d", "7d"]),
        ("state_space", "seasons", "none", []),
        ("state_space", "seasons", "auto", "auto"),
        ("state_space", "transforms", "none", {}),
        ("dawid_skene", "dependent_raters", "1, 2", [["1", "2"]]),
        ("dawid_skene", "dependent_raters", "none", []),
    ],
)
def test_text_is_read_as_the_field_needs_it(family, name, text, value):
    assert shapes_of(family, "model")[name].read(text) == value


def test_two_entries_of_one_name_are_refused_and_not_merged():
    values = values_of({"model": {"factors": {"f": ["a", "b"], "g": ["c", "d"]}}}, "factor_analysis")
    with pytest.raises(ValueError, match="dict_type"):
        FitRequest.model_validate(
            request_from(values | {"model.factors.1.key": ["f"]}, "factor_analysis", "ds_1")
        )


def test_messages_take_the_forms_words_and_leave_users_names_alone():
    advice = "Upload with missing=ERR, or set header_row."
    assert in_plain_words(advice) == "Upload with “Codes for missing” set to ERR, or set “Header row”."
    detail = "The family is latent_class, since 'max_iter. A' holds counts. Name another in model.family."
    assert in_plain_words(without_advice(detail, "model.family")) == (
        "The family is “Latent class”, since 'max_iter. A' holds counts."
    )
