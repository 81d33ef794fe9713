"""What the wheel installs."""

import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("wheel"))
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=folder, versions=["standard"])
    return set(zipfile.ZipFile(wheel).namelist())


def test_every_top_level_name_is_ours(installed):
    packages = {name.split("/")[0] for name in installed if ".dist-info" not in name}
    assert packages == {"emserve", "emserve_service", "emserve_worker"}


def test_templates_and_static_files_ship_in_the_wheel(installed):
    service = ROOT / "service"
    wanted = [*service.glob("*/dashboard/static/*"), *service.glob("*/dashboard/templates/*")]
    assert wanted and {path.relative_to(service).as_posix() for path in wanted} <= installed
