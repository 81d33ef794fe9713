"""Fitted models kept ready to predict. A succeeded fit never changes, so no entry goes stale."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

from emserve.fitting.model import Model
from emserve.limits import MIB
from service.bodies import encode

MOST_BYTES = 32 * MIB  # of documents as JSON; in memory they take a few times that
LEAST_BYTES = 32 * 1024  # what each model counts for at least, which bounds their number too


class ModelCache:
    """The least recently used go first."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, tuple[Model, int]] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def get(self, key: Hashable, read_document: Callable[[], dict[str, Any]]) -> Model:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
                return self._entries[key][0]
        document = read_document()
        model, size = Model(document), max(len(encode(document)), LEAST_BYTES)
        with self._lock:
            if key not in self._entries:
                self._entries[key] = model, size
                self._bytes += size
            while self._bytes > MOST_BYTES and len(self._entries) > 1:
                self._bytes -= self._entries.popitem(last=False)[1][1]
        return model
