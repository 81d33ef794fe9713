import json

from tests import reference


def report(name):
    """What established tools print for a reference case."""
    return next(
        case for case in json.loads(reference.path("models/reports.json").read_text()) if case["name"] == name
    )
