"""The commands and programs in the README and the docs work, and their links lead somewhere."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests import reference

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run_python(page, service, monkeypatch):
    programs = blocks(page, "python")
    assert programs
    monkeypatch.setenv("EMSERVE_URL", service.url)
    exec(compile("\n".join(programs), str(page), "exec"), {"__name__": "__main__"})


def test_the_readme_leads_from_a_running_service_to_predictions(embedded_service, monkeypatch, capsys):
    start, curl, command = blocks(ROOT / "README.md", "sh")
    planned = subprocess.check_output(["make", "--dry-run", start.split()[1]], cwd=ROOT, text=True)
    assert "emserve up --demo" in planned  # which tests/jobs/test_commands.py runs

    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = {**os.environ, "PATH": path, "EMSERVE_URL": embedded_service.url}

    def shell(script):
        script = script.replace("localhost:8000", embedded_service.url)
        return subprocess.check_output(["sh", "-ec", script], cwd=ROOT, env=env, text=True)

    replies = shell(curl)
    trace, end = json.JSONDecoder().raw_decode(replies)
    assert trace["items"][-1]["log_likelihood"] == pytest.approx(-1130.264, abs=1e-3)
    assert json.loads(replies[end:])["label"] == [0]
    assert "bill_length_mm" in shell(command)

    monkeypatch.chdir(ROOT)
    run_python(ROOT / "README.md", embedded_service, monkeypatch)
    assert "Adelie" in capsys.readouterr().out


@pytest.mark.parametrize(
    "page",
    [ROOT / "docs" / "python.md", *sorted((ROOT / "docs" / "families").glob("*.md"))],
    ids=lambda page: page.stem,
)
def test_a_pages_examples_run(page, embedded_service, tmp_path, monkeypatch):
    for table in reference.path("").glob("*.csv"):
        (tmp_path / table.name).symlink_to(table)
    monkeypatch.chdir(tmp_path)
    run_python(page, embedded_service, monkeypatch)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]
