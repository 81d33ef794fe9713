"""Scoring a data set into another. Each task scores a range of rows, and writes one of the result's files."""

from collections import defaultdict
from dataclasses import dataclass

import msgpack
import pyarrow as pa
from pydantic import TypeAdapter
from pydantic_core import from_json
from sqlalchemy import Row

from emserve.documents.groups import stored_group
from emserve.documents.model import load
from emserve.errors import Notice
from emserve.prediction.groups.model import open_model
from emserve.prediction.ranges import RangeScoring
from emserve.store import worker_transitions
from emserve.store.dataset_reader import DatasetReader
from emserve.store.datasets import NewDataset
from emserve.store.queries import Project
from emserve.store.worker_transitions import Claim
from emserve.tables.parts.merging import chained_hashes, merge_profiles
from emserve.tables.parts.part import Part, PartProfile
from emserve.tables.parts.stored_parts import store_file
from emserve.tables.parts.table import common_types, unprofiled_columns
from emserve.tables.profile import pack_profiles
from emserve.tables.stored import PROFILES, StoredTable, rows_at, store_sample
from emserve.tables.table import SAMPLE_ROWS, SampleDraw

MOST_TASKS = 256  # and so files
RANGES_PER_WARNING = 5


@dataclass(frozen=True)
class Task:
    number: int
    start: int
    stop: int


@dataclass(frozen=True)
class Written:
    task: Task
    part: Part
    warnings: list[Notice]


_TASK = TypeAdapter(Task)
_WRITTEN = TypeAdapter(Written)


class ScoringJob:
    stage = "scoring"

    def __init__(self, reader: DatasetReader, dataset: Row, claim: Claim) -> None:
        """The job's checkpoint is its own copy of the model, so the fit may be renamed or deleted meanwhile."""
        self._reader = reader
        self._dataset = dataset
        asked = dataset.recipe["scoring"]
        self.input_id: str = asked["dataset_id"]
        stored = from_json(worker_transitions.read_checkpoint(reader.engine, claim) or b"")
        groups = list(map(stored_group, stored["model"].pop("groups", ())))
        self._scoring = RangeScoring(
            open_model(load(stored["model"]), groups),
            reader.open(Project(reader.engine, dataset.project).dataset(self.input_id)),
            asked["keep"],
            stored["continue"],
            asked["explain"],
            rows_fail_alone=asked["on_error"] == "null",
        )

    def plan(self, claim: Claim) -> list[bytes]:
        ranges = self._scoring.ranges(MOST_TASKS)
        return [_TASK.dump_json(Task(number, rows.start, rows.stop)) for number, rows in enumerate(ranges)]

    def compute(self, claim: Claim, work: bytes) -> bytes:
        return self._write(_TASK.validate_json(work))

    def _write(self, task: Task, schema: pa.Schema | None = None) -> bytes:
        predictions = self._scoring.predict(range(task.start, task.stop))
        tables = predictions.batches
        if schema:
            empty = schema.empty_table()
            tables = (pa.concat_tables([empty, table], promote_options="permissive") for table in tables)
        reader = self._reader
        part, profile = store_file(reader.storage, self._dataset.id, task.number, tables, reader.limits)
        written = _WRITTEN.dump_json(Written(task, part, predictions.warnings))
        return bytes(msgpack.packb([written, profile.packed()]))

    def _with_same_columns(self, results: list[bytes]) -> list[bytes]:
        """Groups' models may differ in their fields, such as `class`. A range that lacks one is scored again."""
        written = list(map(_written, results))
        widest_first = sorted((each.part for each in written), key=lambda part: -len(part.types))
        schema = pa.schema(common_types(widest_first))
        types = [(field.name, str(field.type)) for field in schema]
        return [
            result if list(each.part.types.items()) == types else self._write(each.task, schema)
            for each, result in zip(written, results, strict=True)
        ]

    def join(self, results: list[bytes]) -> NewDataset:
        storage = self._reader.storage
        limits = self._reader.limits
        key = self._dataset.id
        results = self._with_same_columns(results)
        written = list(map(_written, results))
        parts = [each.part for each in written]
        table = StoredTable(
            storage, key, sum(part.n_rows for part in parts), unprofiled_columns(parts[0].types)
        )
        profiles = (PartProfile.unpacked(msgpack.unpackb(result)[1], limits.max_levels) for result in results)
        merged = merge_profiles(parts, profiles, table, limits)
        if table.n_rows > SAMPLE_ROWS:
            draw = SampleDraw().extended(table.n_rows)
            schema = table.read(table.names, 0, 0).schema
            store_sample(storage, key, schema, draw, rows_at(draw.places, table.row_groups(table.names)))
            storage.put(f"{key}/{PROFILES}", pack_profiles(merged.profiles))
        content_hash = chained_hashes(parts)[-1]
        warnings = _joined_warnings(written)
        return NewDataset(
            key, self._dataset.name, table.n_rows, merged.columns, warnings, content_hash, storage.size(key)
        )


def _written(result: bytes) -> Written:
    return _WRITTEN.validate_json(msgpack.unpackb(result)[0])


def _joined_warnings(written: list[Written]) -> list[Notice]:
    """A warning counts only its own task's rows, so it says which they are."""
    if len(written) == 1:
        return written[0].warnings
    by_code: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for each in written:
        for warning in each.warnings:
            by_code[warning.code].append((f"{each.task.start + 1:,} to {each.task.stop:,}", warning.detail))
    joined = []
    for code, found in by_code.items():
        details = {detail for _, detail in found}
        if len(details) == 1 and not any(map(str.isdigit, found[0][1])):  # it counts nothing
            joined.append(Notice(code, found[0][1]))
            continue
        joined += [Notice(code, f"In rows {rows}: {detail}") for rows, detail in found[:RANGES_PER_WARNING]]
        if (n_more := len(found) - RANGES_PER_WARNING) > 0:
            joined.append(
                Notice(code, f"There are {n_more:,} more such warnings, up to rows {found[-1][0]}.")
            )
    return joined
