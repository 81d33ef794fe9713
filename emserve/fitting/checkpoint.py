"""A fit's state, its tasks and their results as bytes: versioned MessagePack. Nothing is pickled."""

from dataclasses import fields
from typing import Any

import msgpack
import numpy as np

from emserve.documents.model import ModelDocument, dump, load
from emserve.em.data import Rows
from emserve.em.prior import NeedsPrior
from emserve.em.short_runs import ShortRuns
from emserve.em.state import Acceleration, Convergence, Posterior, RunBatch, Update
from emserve.errors import Decision, Notice
from emserve.fitting.analyses.calibration import Refits
from emserve.fitting.analyses.replicates import Replicates
from emserve.fitting.fitter import Shard, ShardResult, SliceResult, TimeSlice
from emserve.fitting.groups.fitter import GroupPiece, GroupSlice, GroupSliceResult, GroupsState
from emserve.fitting.groups.own_fit import FoundStart, InnerFit
from emserve.fitting.groups.totals import Noticed, Totals
from emserve.fitting.joint.fitter import Described, Describing, JointState, JointTask
from emserve.fitting.records import Records
from emserve.fitting.result import CandidateResult
from emserve.fitting.state import FitState, Piece
from emserve.model.description.last_pass import Cutoffs
from emserve.model.description.rare_groups import WorstRows
from emserve.model.passes import Pass
from emserve.model.selection import Candidate, Score
from emserve.numerics.reduction import Subtree
from emserve.search.context import Attempt
from emserve.search.recipes import Donor, Recipe
from emserve.search.refinement import Refinement
from emserve.search.screening import Screening
from emserve.search.standing import Optima, Standing, Starts
from emserve.search.state import SearchState
from emserve.search.warm_up import WarmUp

# Raise it in any release that changes a stored class, a family's statistics or the course of the search.
VERSION = 3
_HEADER = f"emserve checkpoint {VERSION}\n".encode()

# A class is stored under its tag, so it can be moved or renamed freely.
_CLASSES: dict[str, Any] = {
    "acceleration": Acceleration,
    "attempt": Attempt,
    "candidate": Candidate,
    "candidate_result": CandidateResult,
    "convergence": Convergence,
    "cutoffs": Cutoffs,
    "decision": Decision,
    "donor": Donor,
    "fit_state": FitState,
    "found_start": FoundStart,
    "group_piece": GroupPiece,
    "group_slice": GroupSlice,
    "group_slice_result": GroupSliceResult,
    "groups_state": GroupsState,
    "inner_fit": InnerFit,
    "joint_state": JointState,
    "joint_task": JointTask,
    "describing": Describing,
    "described": Described,
    "noticed": Noticed,
    "totals": Totals,
    "needs_prior": NeedsPrior,
    "optima": Optima,
    "pass": Pass,
    "piece": Piece,
    "posterior": Posterior,
    "recipe": Recipe,
    "records": Records,
    "refits": Refits,
    "refinement": Refinement,
    "replicates": Replicates,
    "rows": Rows,
    "run_batch": RunBatch,
    "score": Score,
    "screening": Screening,
    "search_state": SearchState,
    "shard": Shard,
    "shard_result": ShardResult,
    "short_runs": ShortRuns,
    "slice_result": SliceResult,
    "standing": Standing,
    "starts": Starts,
    "subtree": Subtree,
    "time_slice": TimeSlice,
    "update": Update,
    "warm_up": WarmUp,
    "worst_rows": WorstRows,
    "warning": Notice,
}
_TAGS = {kind: tag for tag, kind in _CLASSES.items()}
_ARRAY, _TUPLE, _DATACLASS, _DOCUMENT = range(4)


class OtherVersion(Exception):
    """Another version of emserve wrote these bytes. Fits are seeded, so starting again loses only time."""


def dumps(value: Any) -> bytes:
    return _HEADER + _encode(value)


def loads(data: bytes) -> Any:
    if not data.startswith(_HEADER):
        raise OtherVersion
    return _decode(memoryview(data)[len(_HEADER) :])


def _encode(value: Any) -> bytes:
    return msgpack.packb(value, default=_to_extension, strict_types=True)


def _decode(data: bytes | memoryview) -> Any:
    return msgpack.unpackb(data, ext_hook=_from_extension, strict_map_key=False)


def _to_extension(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return msgpack.ExtType(_ARRAY, _encode([value.dtype.str, list(value.shape), value.tobytes()]))
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, tuple):
        return msgpack.ExtType(_TUPLE, _encode(list(value)))
    if isinstance(value, ModelDocument):
        return msgpack.ExtType(_DOCUMENT, _encode(dump(value)))
    tag = _TAGS[type(value)]
    return msgpack.ExtType(
        _DATACLASS, _encode([tag, {f.name: getattr(value, f.name) for f in fields(value)}])
    )


def _from_extension(kind: int, data: bytes) -> Any:
    content = _decode(data)
    if kind == _TUPLE:
        return tuple(content)
    if kind == _ARRAY:
        dtype, shape, buffer = content
        return np.frombuffer(buffer, dtype).reshape(shape).copy()
    if kind == _DOCUMENT:
        return load(content)
    tag, state = content
    return _CLASSES[tag](**state)
