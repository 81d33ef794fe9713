"""Checkpoints, parts and their results as bytes: msgpack, with arrays and our own dataclasses. No pickle."""

import sys
from dataclasses import fields, is_dataclass
from typing import Any

import msgpack
import numpy as np

_ARRAY, _TUPLE, _DATACLASS = range(3)


def pack(value: Any) -> bytes:
    return msgpack.packb(value, default=_extension, strict_types=True)


def unpack(data: bytes) -> Any:
    return msgpack.unpackb(data, ext_hook=_restore, strict_map_key=False)


def _extension(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return msgpack.ExtType(_ARRAY, pack([value.dtype.str, list(value.shape), value.tobytes()]))
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, tuple):
        return msgpack.ExtType(_TUPLE, pack(list(value)))
    if is_dataclass(value):
        state = {field.name: getattr(value, field.name) for field in fields(value)}
        return msgpack.ExtType(_DATACLASS, pack([type(value).__module__, type(value).__name__, state]))
    raise TypeError(f"cannot pack {type(value).__name__}")


def _restore(kind: int, data: bytes) -> Any:
    content = unpack(data)
    if kind == _TUPLE:
        return tuple(content)
    if kind == _ARRAY:
        dtype, shape, buffer = content
        return np.frombuffer(buffer, dtype).reshape(shape).copy()
    module, name, state = content
    dataclass = getattr(sys.modules.get(module), name, None)
    if not (module.startswith("emserve.") and isinstance(dataclass, type) and is_dataclass(dataclass)):
        raise ValueError(f"{module}.{name} is not part of a checkpoint")
    return dataclass(**state)
