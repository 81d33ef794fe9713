"""Making a data set of parts: list them, profile those that are new, and merge the profiles."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass

from pydantic import TypeAdapter
from sqlalchemy import Row

from emserve.errors import EmserveError, Notice
from emserve.store import dataset_jobs
from emserve.store.dataset_reader import DatasetReader, is_made_of_parts
from emserve.store.datasets import NewDataset
from emserve.store.queries import Project
from emserve.store.worker_transitions import Claim
from emserve.tables.parts.folders import TableFile, limit_parts, table_files
from emserve.tables.parts.in_place import profile_file
from emserve.tables.parts.merging import chained_hashes, merge_profiles
from emserve.tables.parts.part import Part, PartProfile
from emserve.tables.parts.stored_parts import profile_stored
from emserve.tables.parts.table import PartsTable, common_types, unprofiled_columns
from emserve.tables.table import SAMPLE_ROWS
from emserve.uris import parse_uri
from emserve.wire import no_rows

TASK_BYTES = 32 * 2**20
FILE_COST_BYTES = 2**19  # what opening a file costs, as bytes read


@dataclass(frozen=True)
class Listed:
    part_id: str
    table_file: TableFile | None = None  # None for a stored data set


_WORK = TypeAdapter(list[Listed])
_IDENTITY = TypeAdapter(tuple[str, TableFile])


class PartsJob:
    stage = "profiling"

    def __init__(self, reader: DatasetReader, dataset: Row) -> None:
        self._reader = reader
        self._dataset = dataset
        self._project = Project(reader.engine, dataset.project)
        self._sources = reader.sources(dataset.project)

    def plan(self, claim: Claim) -> list[bytes]:
        listed: list[Listed] = []
        for asked in self._dataset.recipe["parts"]:
            listed += self._files(asked["uri"]) if "uri" in asked else self._stored(asked["dataset_id"])
            limit_parts(len(listed), self._reader.limits)
        dataset_jobs.list_parts(self._reader.engine, claim, [each.part_id for each in listed])
        works: list[list[Listed]] = []
        n_bytes = TASK_BYTES
        for each in self._unknown(listed):
            if n_bytes >= TASK_BYTES:
                works.append([])
                n_bytes = 0
            works[-1].append(each)
            n_bytes += FILE_COST_BYTES + (each.table_file.file.n_bytes if each.table_file else 0)
        return list(map(_WORK.dump_json, works))

    def _files(self, uri: str) -> list[Listed]:
        def part_id(table_file: TableFile) -> str:
            return (
                "part_"
                + hashlib.sha256(_IDENTITY.dump_json((self._project.name, table_file))).hexdigest()[:32]
            )

        return [
            Listed(part_id(each), each)
            for each in table_files(self._sources, parse_uri(uri), self._reader.limits)
        ]

    def _stored(self, dataset_id: str) -> list[Listed]:
        if is_made_of_parts(self._project.dataset(dataset_id)):
            return list(map(Listed, dataset_jobs.listed_parts(self._reader.engine, dataset_id)))
        return [Listed(dataset_id)]

    def _unknown(self, listed: list[Listed]) -> list[Listed]:
        by_id = {each.part_id: each for each in listed}
        known = dataset_jobs.known_parts(self._reader.engine, list(by_id))
        return [each for part_id, each in by_id.items() if part_id not in known]

    def compute(self, claim: Claim, work: bytes) -> bytes:
        for each in self._unknown(_WORK.validate_json(work)):
            dataset_jobs.add_part(self._reader.engine, claim, *self._profile(each), self._reader.limits)
        return b""

    def _profile(self, listed: Listed) -> tuple[Part, PartProfile]:
        reader = self._reader
        if listed.table_file:
            return profile_file(self._sources, listed.part_id, listed.table_file, reader.limits)
        stored = self._project.dataset(listed.part_id)
        warnings = [Notice(**warning) for warning in stored.warnings]
        return profile_stored(reader.storage, stored.id, reader.open(stored), warnings, reader.limits)

    def join(self, results: list[bytes]) -> NewDataset:
        reader = self._reader
        dataset = self._dataset
        parts = reader.parts(dataset.id)
        if not parts:
            raise no_rows()
        columns = unprofiled_columns(common_types(parts))
        table = PartsTable(reader.storage, dataset.id, columns, parts, self._sources, reader.limits)
        merged = merge_profiles(parts, reader.profiles(parts), table, reader.limits)
        hashes = chained_hashes(parts)
        if table.n_rows > SAMPLE_ROWS:
            self._store_sample(table, hashes)
        n_bytes = reader.storage.size(dataset.id)
        return NewDataset(
            dataset.id, dataset.name, table.n_rows, merged.columns, merged.warnings, hashes[-1], n_bytes
        )

    def _store_sample(self, table: PartsTable, hashes: list[str]) -> None:
        beginning = dataset_jobs.longest_with_hash(self._reader.engine, self._project.name, hashes)
        if beginning and beginning.n_rows > SAMPLE_ROWS:
            with suppress(EmserveError):  # it may be deleted meanwhile, since it need not be one of the parts
                table.store_sample(self._reader.open(beginning))
                return
        table.store_sample(None)
