"""Cutting arrays into one share for each MPI rank, and moving the shares."""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI

from .._inputs.arrays import Array, View
from .._kernels.formats import DType

# Bytes in one collective. Small enough to stay in cache between packing, summing and unpacking,
# and to keep every count far below 2**31.
BUCKET_BYTES = 2**21


class Piece(NamedTuple):
    """A stretch of every rank's share of one array: rank r has `starts[r]` to `stops[r]`."""

    array: int
    starts: list[int]
    stops: list[int]


def cut(arrays: list[View], ranks: int) -> list[list[int]]:
    """Where each rank's share of each array starts, and where the last one ends.

    Every array is cut, so a dominant one cannot upset the balance. The elements that are left
    over go round the ranks, separately for each dtype.
    """
    edges, turns = [], Counter[str]()
    for array in arrays:
        (each, spare), kind = divmod(array.size, ranks), array.dtype.name
        counts = [each + ((rank - turns[kind]) % ranks < spare) for rank in range(ranks)]
        turns[kind] += spare
        edges.append([0, *np.cumsum(counts).tolist()])
    return edges


def flat(array: Array) -> Any:
    """The elements in C order, to be sliced, without a copy."""
    return array.reshape(-1) if array.flags.c_contiguous else array.flat


def _buckets(arrays: list[int], edges: list[list[int]], dtype: DType) -> Iterator[list[Piece]]:
    ranks = len(edges[0]) - 1
    room = capacity = max(1, BUCKET_BYTES // dtype.itemsize // ranks)
    bucket: list[Piece] = []
    for array in arrays:
        starts, ends = edges[array][:-1], edges[array][1:]
        left = max(end - start for start, end in zip(starts, ends, strict=True))
        while left:
            length = min(left, room)
            stops = [min(start + length, end) for start, end in zip(starts, ends, strict=True)]
            bucket.append(Piece(array, starts, stops))
            starts, left, room = stops, left - length, room - length
            if not room:
                yield bucket
                bucket, room = [], capacity
    if bucket:
        yield bucket


def _spans(bucket: list[Piece], rank: int, offset: int = 0) -> Iterator[tuple[int, slice, slice]]:
    """For each piece: its array, its place in that array, and its place in a packed block."""
    for array, starts, stops in bucket:
        length = stops[rank] - starts[rank]
        yield array, slice(starts[rank], stops[rank]), slice(offset, offset + length)
        offset += length


def _direct(bucket: list[Piece], wholes: dict[int, Any], dtype: DType) -> Array | None:
    """The user's own array, if MPI can use it for this bucket with no packing."""
    whole = wholes.get(bucket[0].array) if len(bucket) == 1 else None
    fits = isinstance(whole, np.ndarray) and whole.size < 2**31  # offsets are C ints
    return whole if fits and whole.dtype == dtype and whole.flags.aligned else None  # type: ignore[union-attr]


def _message(array: Array, counts: list[int], offsets: list[int]) -> list[Any]:
    plain = array.view(np.uint16) if array.itemsize == 2 else array  # MPI has no 16-bit floats
    return [plain, (counts, offsets), MPI.Datatype.fromcode(plain.dtype.char)]


class Exchange:
    """The collectives over shares. Arrays are given by their number, as `flat` makes them."""

    def __init__(self, comm: Any, edges: list[list[int]]) -> None:
        self._comm, self._edges, self._rank, self._ranks = comm, edges, comm.rank, comm.size
        self._scratch = np.empty((2, BUCKET_BYTES // 16 + comm.size), np.complex128)

    def _buckets(self, shares: dict[int, Array]) -> Iterator[tuple[list[Piece], DType]]:
        for dtype in dict.fromkeys(share.dtype for share in shares.values()):
            arrays = [array for array, share in shares.items() if share.dtype == dtype]
            yield from ((bucket, dtype) for bucket in _buckets(arrays, self._edges, dtype))

    def _layout(self, bucket: list[Piece]) -> tuple[list[int], list[int]]:
        """How many elements of a bucket each rank has, and where they start when packed."""
        counts = [sum(p.stops[r] - p.starts[r] for p in bucket) for r in range(self._ranks)]
        return counts, [0, *itertools.accumulate(counts[:-1])]

    def _local(self, array: int, span: slice) -> slice:
        first = self._edges[array][self._rank]
        return slice(span.start - first, span.stop - first)

    def reduce_scatter(self, wholes: dict[int, Any], sums: dict[int, Array]) -> None:
        """Sum every rank's `wholes`, into this rank's shares. A missing whole counts as zero.

        It is an all-to-all and a local sum. That sends as many bytes as MPI's own reduce-scatter,
        needs no packing for large arrays, and adds in an order that no MPI library can change.
        """
        me = self._rank
        for bucket, dtype in self._buckets(sums):
            counts, offsets = self._layout(bucket)
            send = _direct(bucket, wholes, dtype)
            if send is None:
                send = self._scratch[0].view(dtype)
                for rank, offset in enumerate(offsets):
                    for array, span, place in _spans(bucket, rank, offset):
                        send[place] = wholes[array][span] if array in wholes else 0
            else:
                offsets = bucket[0].starts
            mine, counts[me] = counts[me], 0
            received = self._scratch[1].view(dtype)
            slots = [mine * rank for rank in range(self._ranks)]
            expected = [mine * (rank != me) for rank in range(self._ranks)]
            self._comm.Alltoallv(
                _message(send, counts, offsets), _message(received, expected, slots)
            )
            terms = [received[slot:] for slot in slots]
            terms[me] = send[offsets[me] :]
            for array, span, place in _spans(bucket, me):
                _add_up([term[place] for term in terms], sums[array][self._local(array, span)])

    def all_gather(self, shares: dict[int, Array], wholes: dict[int, Any]) -> None:
        """Fill every rank's `wholes` from all the ranks' shares."""
        me = self._rank
        for bucket, dtype in self._buckets(shares):
            counts, offsets = self._layout(bucket)
            direct = _direct(bucket, wholes, dtype)
            block = self._scratch[0].view(dtype) if direct is None else direct
            offsets = offsets if direct is None else bucket[0].starts
            for array, span, place in _spans(bucket, me, offsets[me]):
                block[place] = shares[array][self._local(array, span)]  # often the same memory
            self._comm.Allgatherv(MPI.IN_PLACE, _message(block, counts, offsets))
            for rank, offset in enumerate(offsets) if direct is None else ():
                for array, span, place in _spans(bucket, rank, offset):
                    wholes[array][span] = block[place]


def _add_up(terms: list[Array], total: Array) -> None:
    np.add(terms[0], terms[1] if len(terms) > 1 else 0, out=total)
    for term in terms[2:]:
        total += term
