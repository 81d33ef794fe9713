"""Ending a command with one plain line in place of a traceback."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from emserve.errors import EmserveError


@contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except EmserveError as error:
        sys.exit(f"Error: {error.detail}")
