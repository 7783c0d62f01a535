"""Cutting arrays into one share for each MPI rank, and moving the shares."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI

from ._arrays import Array, DType

# Bytes in one collective. Small enough to stay in cache between packing, summing and unpacking,
# and to keep every count far below 2**31.
BUCKET_BYTES = 2**22


class Piece(NamedTuple):
    """A stretch of every rank's share of one array: rank r has `starts[r]` to `stops[r]`."""

    array: int
    starts: list[int]
    stops: list[int]


def cut(sizes: list[int], kinds: list[Any], ranks: int) -> list[list[int]]:
    """Where each rank's share of each array starts, and where the last one ends.

    Every array is cut, so a dominant one cannot upset the balance. The elements that are left
    over go round the ranks, separately for each kind of array.
    """
    edges, turns = [], dict.fromkeys(kinds, 0)
    for size, kind in zip(sizes, kinds, strict=True):
        each, spare = divmod(size, ranks)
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


def _by_dtype(dtypes: dict[int, DType]) -> dict[DType, list[int]]:
    result: dict[DType, list[int]] = {}
    for array, dtype in dtypes.items():
        result.setdefault(dtype, []).append(array)
    return result


class Exchange:
    """The collectives over shares. Arrays are given by their number, as `flat` makes them."""

    def __init__(self, comm: Any, edges: list[list[int]]) -> None:
        self._comm, self._edges, self._rank, self._ranks = comm, edges, comm.rank, comm.size
        self._scratch = np.empty((2, max(BUCKET_BYTES, 16 * comm.size)), np.uint8)

    def _spans(self, bucket: list[Piece], rank: int) -> Iterator[tuple[int, slice, slice]]:
        """For each piece: its array, its place in that array, and its place in the rank's block."""
        offset = 0
        for array, starts, stops in bucket:
            length = stops[rank] - starts[rank]
            yield array, slice(starts[rank], stops[rank]), slice(offset, offset + length)
            offset += length

    def _blocks(self, bucket: list[Piece], dtype: DType) -> tuple[Array, list[Array]]:
        counts = [
            sum(p.stops[rank] - p.starts[rank] for p in bucket) for rank in range(self._ranks)
        ]
        whole = self._scratch[0].view(dtype)[: sum(counts)]
        return whole, np.split(whole, np.cumsum(counts[:-1], dtype=int))

    def _local(self, array: int, span: slice) -> slice:
        first = self._edges[array][self._rank]
        return slice(span.start - first, span.stop - first)

    def reduce_scatter(self, wholes: dict[int, Any], sums: dict[int, Array]) -> None:
        """Sum every rank's `wholes`, into this rank's shares. A missing whole counts as zero."""
        for dtype, arrays in _by_dtype({k: share.dtype for k, share in sums.items()}).items():
            for bucket in _buckets(arrays, self._edges, dtype):
                send, blocks = self._blocks(bucket, dtype)
                for rank, block in enumerate(blocks):
                    for array, span, place in self._spans(bucket, rank):
                        block[place] = wholes[array][span] if array in wholes else 0
                received = self._scratch[1].view(dtype)[: blocks[self._rank].size]
                self._comm.Reduce_scatter(send, received, [block.size for block in blocks], MPI.SUM)
                for array, span, place in self._spans(bucket, self._rank):
                    sums[array][self._local(array, span)] = received[place]

    def all_gather(self, shares: dict[int, Array], wholes: dict[int, Any]) -> None:
        """Fill every rank's `wholes` from all the ranks' shares."""
        for dtype, arrays in _by_dtype({k: share.dtype for k, share in shares.items()}).items():
            for bucket in _buckets(arrays, self._edges, dtype):
                whole, blocks = self._blocks(bucket, dtype)
                for array, span, place in self._spans(bucket, self._rank):
                    blocks[self._rank][place] = shares[array][self._local(array, span)]
                counts = [block.nbytes for block in blocks]
                self._comm.Allgatherv(MPI.IN_PLACE, [whole.view(np.uint8), counts, MPI.BYTE])
                for rank, block in enumerate(blocks):
                    for array, span, place in self._spans(bucket, rank):
                        wholes[array][span] = block[place]
