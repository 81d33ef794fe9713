"""Disposable arrays that may be larger than memory."""

import os
import tempfile
from math import prod
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from emserve.em.arrays import Array

IN_MEMORY_BYTES = 32 * 2**20


def scratch_array(shape: tuple[int, ...], folder: Path | None, dtype: DTypeLike = float) -> Array:
    """Large ones map a file without a name, which the system frees even if the process is killed."""
    size = prod(shape) * np.dtype(dtype).itemsize
    if size <= IN_MEMORY_BYTES:
        return np.empty(shape, dtype)
    if folder is not None:
        folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder) as file:
        file.truncate(size)
        if hasattr(os, "posix_fallocate"):  # a full disk is then an OSError now, not a signal later
            os.posix_fallocate(file.fileno(), 0, size)
        return np.asarray(np.memmap(file, dtype, "r+", shape=shape))
