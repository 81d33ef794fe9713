"""The folder of disposable files, which a killed process cannot tidy by itself."""

import fcntl
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from emserve.store.cleanup import ORPHAN_AGE

WORKER_PREFIX = "worker_"
# Long enough for a worker to lock the folder that it has just made.
NEW_SECONDS = 10


def reserve_folder(scratch_dir: Path, worker_id: str) -> Path:
    """A folder that stays locked for as long as this process lives."""
    folder = scratch_dir / worker_id
    folder.mkdir(parents=True)
    fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX)
    return folder


def sweep_scratch(scratch_dir: Path) -> None:
    """Delete the folders of dead workers, and uploads that were left behind."""
    for entry in scratch_dir.iterdir():
        with suppress(FileNotFoundError):  # another worker is sweeping too
            age = time.time() - entry.stat().st_mtime
            if entry.name.startswith(WORKER_PREFIX):
                if age > NEW_SECONDS and not _is_locked(entry):
                    shutil.rmtree(entry)
            elif age > ORPHAN_AGE.total_seconds():
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()


def _is_locked(folder: Path) -> bool:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(descriptor)
    return False
