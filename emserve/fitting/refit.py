"""A refit: the request that `options.init.fit_id` stands for, and where it starts.

It inherits whatever it does not name. Only the exceptions are listed here, so a new field is inherited too.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic_core import from_json

from emserve.distributions.regression.design_matrix import term_name
from emserve.documents.groups import Group
from emserve.documents.model import ModelDocument
from emserve.documents.upgrade import upgraded_options
from emserve.em.parameters import placeholder
from emserve.errors import InvalidRequest
from emserve.fitting.groups.planning import with_sequences_apart
from emserve.model.family import Family
from emserve.schemas.requests import FitRequest, Options
from emserve.schemas.validation import validate
from emserve.specs.base import ModelSpec, bad_model
from emserve.specs.column_selection import ColumnSelector
from emserve.specs.fields import Body
from emserve.specs.layout import Layout

NOT_INHERITED = ("init", "max_seconds")
ALTERNATIVES = ("bootstrap", "standard_errors")  # naming one clears the other
# The earlier parameters mean something only for the same columns, on the same scale.
BINDING_FIELDS = ("family", "columns", "transforms", "response_column", "distribution")


@dataclass(frozen=True)
class EarlierFit:
    document: ModelDocument
    options: dict[str, Any]
    groups: Sequence[Group] = ()


class Refit:
    def __init__(self, request: FitRequest, earlier: EarlierFit) -> None:
        self._document = document = earlier.document
        self.parameters = document.parameters
        self.class_names = document.class_names
        self.constants = document.profile.constants
        self._model = document.spec.model_dump(mode="json")
        model, options = request.changes["model"], request.changes["options"]
        if "family" in model:
            self._require_same("family", model["family"])
        offered = {"model": self._model, "options": _options_to_inherit(earlier, options)}
        self.inherited = {
            f"{part}.{name}"
            for part, fields in offered.items()
            for name in fields.keys() - request.changes[part].keys()
        }
        model = _merged(self._model, model, type(document.spec))
        options = _merged(offered["options"], options, Options)
        # The schema requires data, which planning is given apart.
        whole = {"data": {"rows": []}, "model": model, "options": options | {"init": None}}
        parsed = validate(whole, FitRequest)
        assert parsed.model is not None
        self.spec: ModelSpec = with_sequences_apart(parsed.model)
        self.group_choices = {
            name: value for name, value in document.group_choices.items() if f"model.{name}" in self.inherited
        }
        self.chosen_supports = document.layout.chosen_supports
        self.open_codes = _open_codes(document.layout, request.changes["model"].get("missing"))
        self._groups = earlier.groups if self.spec.group_column == document.spec.group_column else ()
        self.options = parsed.options.model_copy(update={"init": request.options.init})
        has_smaller_model = self._model.get("n_components", 1) > max(len(document.layout.classes or ()), 1)
        if "options.likelihood_ratio_test" in self.inherited and not has_smaller_model:
            self.options = self.options.model_copy(update={"likelihood_ratio_test": None})

    def group_starts(self) -> dict[str, dict[str, Any]]:
        """Each group's parameters, with what it chose. Whether it needs a prior is decided anew."""
        starts = {}
        for group in self._groups:
            if group.document is not None:
                own = from_json(group.document)
                if any(each.get("is_constant") for each in own.get("layout", {}).get("variables", ())):
                    continue  # it is searched afresh, since it may have moved
                model = self._document.model | own["model"]
                chosen = {name: model[name] for name in self.group_choices.keys() - {"prior"}}
                starts[group.name] = {"model": chosen, "parameters": own["parameters"]}
        return starts

    def resolve(self, selector: ColumnSelector) -> tuple[ModelSpec, Layout]:
        """An inherited label column that the data lacks means unknown labels. It stays for the next refit."""
        label_column = self.spec.named_label_column if "model.label_column" in self.inherited else None
        if label_column is not None and not selector.table.has(label_column):
            spec, layout = self.spec.model_copy(update={"label_column": None}).resolve(selector)
            spec = spec.model_copy(update={"label_column": label_column})
        else:
            spec, layout = self.spec.resolve(selector)
        fields = spec.model_dump(mode="json")
        for name in BINDING_FIELDS:
            if name in self._model:
                self._require_same(name, fields[name])
        return spec, layout

    def _require_same(self, name: str, value: Any) -> None:
        if value != self._model[name]:
            detail = (
                f"model.{name} is {value!r:.1000}, but the fit in init.fit_id has {self._model[name]!r:.1000}. "
                "Give that value, or start without that fit."
            )
            raise bad_model(name, detail)

    def start_of(self, family: Family, layout: Layout) -> dict[str, Any]:
        """The earlier parameters, less those of whatever the request has cleared. A new term starts at 0.

        There are none if a constant has moved, since its variance leaves the new rows no density to start from.
        """
        values = {v.name: v.centre + v.mean for v in layout.variables if v.is_constant}
        constants = (v for v in self._document.layout.variables if v.is_constant)
        if not self.options.fixed and any(values.get(v.name) != v.centre + v.mean for v in constants):
            return {}
        cleared = set(self._document.build()[0].public_names) - set(family.public_names)
        start = {name: value for name, value in self.parameters.items() if name not in cleared}
        variables = (*layout.variables, *layout.covariates)
        baselines = {
            term_name(variable.name, variable.levels[0]) for variable in variables if variable.levels
        }
        for terms_name in [name for name in start if name.endswith("terms")]:
            name = terms_name.removesuffix("terms") + "coefficients"
            if name not in start or name in self.options.fixed:
                continue
            given = dict(zip(start[terms_name], np.moveaxis(start[name], -1, 0), strict=True))
            wanted = family.export(placeholder(family.specs))[terms_name]
            # A level that has become the baseline still says where the intercept starts.
            terms = [*wanted, *(term for term in given if term in baselines)]
            zero = np.zeros(np.shape(start[name])[:-1])
            start[terms_name] = terms
            start[name] = np.stack([given.get(term, zero) for term in terms], axis=-1).tolist()
        return start

    @contextmanager
    def naming_inherited(self) -> Iterator[None]:
        """A refusal of a field that the request never named says where it came from."""
        try:
            yield
        except InvalidRequest as error:
            if error.field not in self.inherited:
                raise
            detail = f"{error.detail} {error.field} is inherited from the fit in init.fit_id."
            if error.field.removeprefix("model.") not in BINDING_FIELDS:
                detail += " Null clears it."
            raise type(error)(error.code, detail, field=error.field) from None


def _open_codes(layout: Layout, named: dict[str, Any] | None) -> tuple[str, ...]:
    """Those of the earlier fit's that this request does not settle. An empty `missing` settles all."""
    return tuple(name for name in layout.open_codes if named is None or (named and name not in named))


def _options_to_inherit(earlier: EarlierFit, named: dict[str, Any]) -> dict[str, Any]:
    cleared = set(NOT_INHERITED)
    if any(named.get(name) for name in ALTERNATIVES):
        cleared.update(ALTERNATIVES)
    options = upgraded_options(earlier.options, earlier.document.first_version)
    return {name: value for name, value in options.items() if name not in cleared}


def _merged(inherited: dict[str, Any], named: dict[str, Any], schema: type[Body]) -> dict[str, Any]:
    """Null stays where it is a value, so that nothing is chosen in its place. Elsewhere it gives the default."""
    takes_no_null = {name for name, field in schema.model_fields.items() if field.default is not None}
    fields = inherited | named
    return {name: value for name, value in fields.items() if value is not None or name not in takes_no_null}
