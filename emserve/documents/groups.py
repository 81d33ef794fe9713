"""A group's model as it is stored and exported: only the fields in which it differs from the pooled model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json, to_json

from emserve.documents.class_names import inherit_class_names
from emserve.documents.model import ModelDocument, dump, load

Stored = dict[str, Any]

GROUPS_PER_CHUNK = 256


@dataclass(frozen=True)
class Group:
    name: str
    n_rows: int
    n_components: int
    document: str | None  # JSON, which stays unread until it is needed. None if the pooled model serves


def own_fields(document: Stored, pooled: Stored) -> Stored:
    """Of `model` and `layout`, likewise only their fields that differ."""
    own = {name: value for name, value in document.items() if value != pooled.get(name)}
    for part in ("model", "layout"):
        own[part] = {name: value for name, value in own.get(part, {}).items() if value != pooled[part][name]}
    if not own["layout"]:
        del own["layout"]
    return own | {name: document.get(name) for name in ("parameters", "memory")}


def group_document(group: Group, pooled: Stored) -> ModelDocument:
    """A group's classes have the pooled model's names, if it has as many."""
    assert group.document is not None
    own = from_json(group.document)
    never_shared = {"class_names": None, "memory": own.get("memory")}
    parts = {part: pooled[part] | own.get(part, {}) for part in ("model", "layout")}
    document = load(pooled | own | never_shared | parts)
    return inherit_class_names(document, pooled["class_names"]) if pooled["class_names"] else document


def stored_group(row: Stored) -> Group:
    """From a row of the table of groups, or an entry of an export's `groups`."""
    document = row["document"]
    if isinstance(document, dict):
        document = to_json(document, inf_nan_mode="null").decode()
    return Group(row["group"], row["n_rows"], row["n_components"], document)


def export_chunks(document: ModelDocument, groups: Sequence[Group]) -> Iterator[bytes]:
    """An export's JSON: the document and any `groups`. Their warnings may quote cells, and stay out."""
    whole = to_json(dump(document), inf_nan_mode="null")
    if not groups:
        yield whole
        return
    yield whole[:-1] + b',"groups":['
    for first in range(0, len(groups), GROUPS_PER_CHUNK):
        entries = b",".join(map(_exported, groups[first : first + GROUPS_PER_CHUNK]))
        yield b"," + entries if first else entries
    yield b"]}"


def _exported(group: Group) -> bytes:
    head = to_json({"group": group.name, "n_rows": group.n_rows, "n_components": group.n_components})
    return head[:-1] + b',"document":' + (group.document or "null").encode() + b"}"
