"""Disposable arrays that may be larger than memory."""

import os
import shutil
import tempfile
from math import prod
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from emserve.numerics.arrays import Array

IN_MEMORY_BYTES = 32 * 2**20


def _made(folder: Path | None) -> Path:
    folder = folder or Path(tempfile.gettempdir())
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def room_for_a_cache(folder: Path | None) -> int:
    """Bytes. Half of the free disk is left for the database and uploads, which may share it."""
    return max(shutil.disk_usage(_made(folder)).free // 2, IN_MEMORY_BYTES)


def scratch_array(shape: tuple[int, ...], folder: Path | None, dtype: DTypeLike = float) -> Array:
    """Large ones map a file without a name, which the system frees even if the process is killed."""
    size = prod(shape) * np.dtype(dtype).itemsize
    if size <= IN_MEMORY_BYTES:
        return np.empty(shape, dtype)
    with tempfile.TemporaryFile(dir=_made(folder)) as file:
        file.truncate(size)
        if hasattr(os, "posix_fallocate"):  # a full disk is then an OSError now, not a signal later
            os.posix_fallocate(file.fileno(), 0, size)
        return np.asarray(np.memmap(file, dtype, "r+", shape=shape))
