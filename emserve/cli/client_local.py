"""What `fit --local` and `predict --export` do. They need no service."""

from pathlib import Path
from typing import Any

from emserve.cli.client_io import check_output, exit_on_error, source, write_predictions
from emserve.cli.client_report import Extras, show_fit
from emserve.client import local, offline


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
    export: Path, file: Path, file_options: Any, output: Path | None, keep: list[str], resume: bool | None
) -> None:
    with exit_on_error():
        check_output(output, file, export)
        write_predictions(offline.load(export), file, file_options, output, keep, resume)
