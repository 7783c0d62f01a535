"""Making the ranks agree, and making them fail together."""

import contextlib
import hashlib
import time
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from mpi4py import MPI

from .._base.arrays import Array
from .._kernels.formats import native
from .exchange import flat

PATIENCE = 10.0  # seconds


class Team:
    def __init__(self, comm: MPI.Intracomm) -> None:
        self.comm = comm
        self._out_of_step = self._lost = False
        self._action: str | None = None  # of the `meeting` that has yet to `agree`

    @contextlib.contextmanager
    def meeting(self, action: str) -> Iterator[None]:
        """If the block fails before its `agree`, all ranks raise. Till then it must not send."""
        self._action = action
        try:
            yield
        except BaseException as error:
            if self._action:
                self._exchange(_portable(error), {}, None)
            raise
        if self._action:
            self.agree({})

    def agree(self, facts: dict[str, object], offer: object = None) -> list[Any]:
        """Raise unless the facts are the same on every rank. Returns each rank's offer."""
        reports = self._exchange(None, facts, offer)
        for rank, (problem, _, _) in enumerate(reports):
            if problem:
                raise problem[0](f"on rank {rank}: {problem[1]}")
        for rank, (_, theirs, _) in enumerate(reports):
            for what, value in reports[0][1].items():
                if theirs.get(what) != value:
                    raise ValueError(
                        f"ranks 0 and {rank} differ in their {what}; make them the same"
                    )
        return [offered for _, _, offered in reports]

    def _exchange(self, problem: object, facts: dict[str, object], offer: object) -> list[Any]:
        digests = {"calls": self._action, **{what: _digest(fact) for what, fact in facts.items()}}
        self._action = None
        if self._out_of_step:
            self._regroup()
        reports = self.comm.allgather((problem, digests, offer))
        self._out_of_step = len({theirs["calls"] for _, theirs, _ in reports}) > 1
        return reports

    def _regroup(self) -> None:
        """Ranks that have failed in different calls may have exited, so wait only so long."""
        for _ in range(2):  # a rank that comes too late gets through the first barrier only
            barrier, deadline = self._lost or self.comm.Ibarrier(), time.monotonic() + PATIENCE
            while barrier is True or not barrier.Test():
                if self._lost or time.monotonic() > deadline:
                    self._lost = True
                    raise RuntimeError(
                        "the ranks failed in different collective calls, and not all have come to "
                        "this one; let a signal handler set a flag, and agree on it between steps"
                    )
                time.sleep(0.001)


_TEAM = MPI.Comm.Create_keyval(delete_fn=lambda comm, key, team: team.comm.Free())


def team_of(comm: MPI.Intracomm) -> Team:
    """It talks over a duplicate, so that a call left half-way cannot meet one of the user's."""
    if (team := comm.Get_attr(_TEAM)) is None:
        comm.Set_attr(_TEAM, team := Team(comm.Dup()))
    assert isinstance(team, Team)
    return team


def _digest(value: object) -> bytes:
    return hashlib.blake2b(repr(value).encode(errors="replace"), digest_size=16).digest()


def fingerprint(value: Any) -> object:
    """`value` with a checksum in place of each array in it, whatever that array's layout."""
    if isinstance(value, Mapping):
        return sorted((str(key), fingerprint(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return [fingerprint(item) for item in value]
    if hasattr(value, "__array__"):
        return np.shape(value), _checksum(np.asarray(value))
    return "a function" if callable(value) else value


def _checksum(array: Array) -> int:
    elements, crc = flat(np.asarray(array)), 0
    for start in range(0, array.size, 2**20):  # in pieces, so that no whole copy is made
        piece = np.ascontiguousarray(elements[start : start + 2**20], native(array.dtype))
        crc = zlib.crc32(piece.view(np.uint8).data, crc)
    return crc


def _portable(error: BaseException | None) -> tuple[type[BaseException], str] | None:
    """The nearest class of `error` that every rank can import and make from a message."""
    if error is None:
        return None
    for kind in type(error).__mro__:
        if kind.__module__ in ("builtins", "numba_optim._errors"):
            with contextlib.suppress(TypeError):
                kind("")
                return kind, str(error)
    return RuntimeError, str(error)
