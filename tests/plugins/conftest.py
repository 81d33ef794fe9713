import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from emserve.distributions import registry

EXAMPLE = Path(__file__).parents[2] / "examples" / "von_mises"
TRIALS = Path(__file__).with_name("trial_distributions.py")
CLASSES = [
    "Normal",
    "ClosedNormal",
    "WrongEstimate",
    "Geometric",
    "ShiftedLognormal",
    "Raises",
    "NeverFinite",
    "BadRange",
    "Absent",
]


@pytest.fixture(scope="package")
def installed(tmp_path_factory):
    """A folder into which pip has installed the example, beside a package of the trial distributions."""
    folder = tmp_path_factory.mktemp("site")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "--target", folder, EXAMPLE], check=True, capture_output=True)
    shutil.copy(TRIALS, folder)
    (metadata := folder / "trials-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: trials\nVersion: 1\n")
    entries = "".join(f"{name} = {TRIALS.stem}:{name}\n" for name in CLASSES)
    (metadata / "entry_points.txt").write_text(f"[emserve.distributions]\n{entries}")
    return folder


@pytest.fixture
def plugins(installed, monkeypatch):
    monkeypatch.syspath_prepend(installed)
    monkeypatch.setattr(registry, "_plugins", {})
