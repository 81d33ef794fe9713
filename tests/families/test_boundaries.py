"""What import-linter cannot see of the families' boundaries."""

import re
from pathlib import Path

from emserve.families.registry import FAMILIES

ROOT = Path(__file__).parents[2]
NAME = f"[\"']({'|'.join(FAMILIES)})[\"']"
PROBE = re.compile(rf"(==|!=|\bin [(\[{{]) ?{NAME}|(getattr|hasattr)\([\w.]*\b(spec|family), [\"']")
# Old documents are upgraded by what their families were when they were written.
EXEMPT = ("emserve/families/", "emserve/documents/upgrade.py")


def test_no_other_code_compares_a_familys_name_or_probes_its_fields():
    sources = {
        path.relative_to(ROOT).as_posix(): path.read_text()
        for folder in ("emserve", "service", "worker")
        for path in (ROOT / folder).rglob("*.py")
    }
    assert PROBE.search(sources["emserve/documents/upgrade.py"])
    assert [
        name for name, text in sources.items() if not name.startswith(EXEMPT) and PROBE.search(text)
    ] == []
