"""What `fit --local`, `predict --export` and `evaluate --export` do. They need no service."""

from pathlib import Path
from typing import Any

from emserve.cli.client_evaluation import show_evaluation
from emserve.cli.client_io import check_output, exit_on_error, source, write_predictions
from emserve.cli.client_report import Extras, show_fit
from emserve.client import local, offline
from emserve.client.model import Asked


def fit(
    file: Path,
    file_options: Any,
    request: dict[str, Any],
    output: Path | None,
    *,
    as_json: bool,
    **extras: Any,
) -> None:
    with exit_on_error():
        check_output(output, file)
        data = source(file, file_options)
        fitted = local.fit(data, **request, progress=None if as_json else True, **file_options)
        show_fit(fitted, output, as_json=as_json, links={}, extras=Extras(**extras))


def predict(
    export: Path,
    file: Path,
    file_options: Any,
    output: Path | None,
    asked: dict[str, Any],
    state: Path | None,
) -> None:
    with exit_on_error():
        check_output(output, file, export)
        write_predictions(offline.load(export), file, file_options, output, Asked(**asked), state)


def evaluate(export: Path, file: Path, file_options: Any, asked: dict[str, Any], *, as_json: bool) -> None:
    with exit_on_error():
        found = offline.load(export).evaluate(source(file, file_options), **asked, **file_options)
        show_evaluation(found, as_json=as_json)
