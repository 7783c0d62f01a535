"""Walking a row that is not flat, with the kernel that serves flat ones.

The row is cut into tiles of some lines each. An operand whose elements are not adjacent is
copied through a buffer that stays in the cache; the kernel reaches the others where they lie.
"""

import functools
from collections.abc import Callable

from llvmlite import ir
from numba import types

from ..._kernels.formats import UNIFORM, item_size
from ..._kernels.jit import Site, Value, divide, intrinsic, jitable, least, specialised
from ..._kernels.lanes import integers
from ..._kernels.operands import COUNT, MEASURED, NUMBER
from ..._kernels.records import BYTE, WORD, Record, ints_at, on_stack, pointer, record, words_at
from ..._kernels.table import Row, Table
from ..._plan.geometry import BAND, SHORT
from .kernels import LINE, prefetch

BUFFER_BYTES = 2**16
# With their padding. They come from the heap, since a thread's whole stack may be smaller.
SCRATCH_BYTES = BUFFER_BYTES + 2 * LINE * BAND * COUNT
JOINED_ELEMENTS = 1024  # in a tile of short lines
LISTED_LINES = 32  # in a tile of sparse rows: with more, their arrays would wait for memory in turn
# No processor foresees where the next lines of a patch are, or the next columns of a transpose.
LINES_AHEAD, PREFETCHED_BYTES, COLUMNS_AHEAD = 2, 512, 32


@record
class Stream(Record):
    """How one operand is reached. Distances are in bytes."""

    operand: int
    size: int  # of an element
    step: int  # along a line
    pitch: int  # from line to line
    indices: int  # the address of the lines' positions, or 0 if they follow each other
    corner: int  # where the two innermost axes start
    buffer: int  # 0 if it needs none
    buffered_from: int  # what the buffer holds, if it may be used again


new_streams, new_addresses = on_stack(Stream, COUNT), on_stack(types.int64, COUNT)
Invoke = Callable[[int, tuple[int, ...]], None]  # calls a kernel with its arguments


def _copier(size: int) -> Callable[[int, int, int, int, int, int, int, bool], None]:
    """Make `_copy_pieces` for pieces of `size` to twice `size` bytes, which take two moves each."""

    @intrinsic(types.void)
    def move(site: Site, to: Value, source: Value, piece: Value) -> None:
        builder, kind = site.builder, ir.VectorType(BYTE, size)
        for offset in (WORD(0), builder.sub(piece, WORD(size))):
            places = [pointer(builder, builder.add(each, offset), kind) for each in (to, source)]
            builder.store(builder.load(places[1], align=1), places[0], align=1)

    @specialised(size)
    def copy(
        near: int, pitch: int, far: int, leap: int, indices: int, piece: int, count: int, back: bool
    ) -> None:
        # These wait for memory, and the shorter a loop is, the more of its turns wait at once.
        positions, k = words_at(indices), 0
        if indices == 0 and back:
            near, pitch, far, leap = far, leap, near, pitch
        while indices == 0 and k < count:
            move(near, far, piece)
            near, far, k = near + pitch, far + leap, k + 1
        # Ask for both ends of the next tile's pieces. The list is followed by more memory.
        while k < count and not back:
            prefetch(far + leap * positions[k + count])
            move(near, far + leap * positions[k], piece)
            near, k = near + pitch, k + 1
        while k < count:
            prefetch(far + leap * positions[k + count] + piece - 1)
            move(far + leap * positions[k], near, piece)
            near, k = near + pitch, k + 1

    return copy


def _transposer(size: int) -> Callable[[int, int, int, int], None]:
    """Make a function that turns 4 × 4 elements in registers."""
    four = ir.VectorType(ir.IntType(8 * size), 4)

    def transpose(site: Site, to: Value, pitch: Value, source: Value, step: Value) -> None:
        builder = site.builder

        def places(start: Value, stride: Value) -> list[Value]:
            offsets = (builder.mul(stride, stride.type(k)) for k in range(4))
            return [pointer(builder, builder.add(start, offset), four) for offset in offsets]

        def mix(first: Value, second: Value, *orders: list[int]) -> list[Value]:
            return [builder.shuffle_vector(first, second, integers(order)) for order in orders]

        a, b, c, d = (builder.load(place, align=1) for place in places(source, step))
        pairs = [0, 4, 1, 5], [2, 6, 3, 7]
        halves = zip(mix(a, b, *pairs), mix(c, d, *pairs), strict=True)
        lines = [line for half in halves for line in mix(*half, [0, 1, 4, 5], [2, 3, 6, 7])]
        for line, place in zip(lines, places(to, pitch), strict=True):
            builder.store(line, place, align=1)

    return intrinsic(types.void)(transpose)  # type: ignore[no-any-return]


copy1, copy2, copy4, copy8, copy16 = map(_copier, (1, 2, 4, 8, 16))
transpose2, transpose4, transpose8 = map(_transposer, (2, 4, 8))


@jitable
def _copy_pieces(
    near: int, pitch: int, far: int, leap: int, indices: int, piece: int, count: int, back: bool
) -> None:
    """Copy pieces that are `leap` apart, or listed, to `pitch` apart in the buffer, or `back`.

    No byte between them is touched.
    """
    if piece >= 16:
        for done in range(0, piece, 32):
            size = least(piece, 32)
            start = least(done, piece - size)  # the last part may overlap the one before
            copy16(near + start, pitch, far + start, leap, indices, size, count, back)
    elif piece >= 8:
        copy8(near, pitch, far, leap, indices, piece, count, back)
    elif piece >= 4:
        copy4(near, pitch, far, leap, indices, piece, count, back)
    elif piece >= 2:
        copy2(near, pitch, far, leap, indices, piece, count, back)
    else:
        copy1(near, pitch, far, leap, indices, piece, count, back)


@jitable
def _copy_transposed(stream: Stream, far: int, width: int, lines: int, pitch: int) -> None:
    size, step = stream.size, stream.step
    for corner in range(0, width, 4):
        column = least(corner, width - 4)  # the last block may overlap the one before
        for ahead in range(corner + COLUMNS_AHEAD, corner + COLUMNS_AHEAD + 4):
            for offset in range(0, lines * size + LINE - 1, LINE):
                prefetch(far + ahead * step + offset)
        for top in range(0, lines, 4):
            line = least(top, lines - 4)
            to = stream.buffer + line * pitch + column * size
            source = far + line * size + column * step
            if size == 4:
                transpose4(to, pitch, source, step)
            elif size == 8:
                transpose8(to, pitch, source, step)
            else:
                transpose2(to, pitch, source, step)


@jitable
def _copy_tile(
    stream: Stream, far: int, indices: int, width: int, lines: int, pitch: int, back: bool
) -> None:
    """Between an array and its buffer, in which lines are `pitch` elements apart."""
    near, size, step, leap = stream.buffer, stream.size, stream.step, stream.pitch
    if stream.operand == NUMBER:
        for line in range(lines):
            first = far + leap * (words_at(indices)[line] if indices else line)
            for column in range(width):
                ints_at(near)[line * pitch + column] = first + column * step >> 2
        return
    pitch, transposed = pitch * size, step != size and leap == size and indices == 0
    if transposed and 2 <= size <= 8 and not back and least(width, lines) >= 4:
        _copy_transposed(stream, far, width, lines, pitch)
        return
    # Each of `passes` copies `count` pieces: whole lines, or else along the tile's longer side.
    passes, near_jump, far_jump, piece, count, positions = 1, 0, 0, width * size, lines, 0
    if step != size and width < lines:
        passes, near_jump, far_jump, piece = width, size, step, size
    elif step != size:
        passes, near_jump, far_jump, piece, count = lines, pitch, leap, size, width
        pitch, leap, positions, indices = size, step, indices, 0
    for k in range(passes):
        start = far + far_jump * (words_at(positions)[k] if positions else k)
        _copy_pieces(near + k * near_jump, pitch, start, leap, indices, piece, count, back)


@jitable
def _open_streams(row: Row, used: int, streams: Stream, scratch: int) -> tuple[int, int, int, int]:
    """Gives the number of streams, and a tile's width, lines and pitch."""
    inner, outer = row.axes, row.axes[1]
    joined, count, buffered_bytes = inner.extent < SHORT, 0, 0
    for k in range(COUNT):
        if used >> k & 1 == 0:
            continue
        stream, size = streams[count], item_size(row.formats[k])
        stream.operand, stream.size, stream.buffered_from = k, size, -1
        stream.step, stream.pitch = inner.strides[k], outer.strides[k]
        stream.indices = outer.indices if row.compact >> k & 1 == 0 and stream.pitch != 0 else 0
        adjacent = stream.step == size and k != NUMBER
        if joined:
            gapless = stream.pitch == size * inner.extent or outer.extent == 1
            adjacent &= stream.indices == 0 and gapless
        stream.buffer = not (adjacent or row.formats[k] & UNIFORM)
        buffered_bytes += size * stream.buffer
        count += 1
    width, lines, pitch = inner.extent, outer.extent, inner.extent
    if buffered_bytes > 0:
        room = divide(BUFFER_BYTES, buffered_bytes)[0]
        if joined:
            lines = divide(least(room, JOINED_ELEMENTS), width)[0]
            lines = least(lines, LISTED_LINES) if outer.indices else lines
            lines -= lines & 15 if lines > 16 else 0  # which leaves the kernel no ragged end
        else:
            lines = least(lines, BAND)
            width = least(width, least(divide(room, lines)[0], 2048) & -16)
            pitch = width + 15 & -16 | 16  # an odd multiple, or lines would share cache sets
    buffers = scratch + LINE - 1 & -LINE
    for k in range(count):
        if streams[k].buffer:
            streams[k].buffer = buffers
            buffers += lines * pitch * streams[k].size + LINE - 1 & -LINE
    return count, width, lines, pitch


@functools.cache
def make_walk(invoke: Invoke) -> Callable[[int, Table, Row, int, int, int, int], None]:
    """Make `walk`, which only measures if it is given the address of a `partial` sum."""

    @specialised(invoke.__qualname__)
    def walk(
        kernel: int, table: Table, row: Row, start: int, stop: int, partial: int, scratch: int
    ) -> None:
        streams, addresses = new_streams(), new_addresses()
        used, stored = (row.used & MEASURED, 0) if partial else (row.used, row.stored)
        count, most_columns, most_lines, pitch = _open_streams(row, used, streams, scratch)
        length, height = row.axes.extent, row.axes[1].extent
        joined, last_tile = length < SHORT, 0
        while start < stop:
            rest, column = divide(start, length)
            rest, line = divide(rest, height)
            for k in range(count):
                streams[k].corner = row.origins[streams[k].operand]
            for depth in range(2, row.axis_count):
                axis = row.axes[depth]
                rest, place = divide(rest, axis.extent)
                position = words_at(axis.indices)[place] if axis.indices != 0 else place
                for k in range(count):
                    operand = streams[k].operand
                    distance = place if row.compact >> operand & 1 else position
                    streams[k].corner += distance * axis.strides[operand]
            end = least(length, column + stop - start)
            lines = least(least(most_lines, height - line), divide(stop - start, length)[0])
            lines = lines if column == 0 and end == length else 1
            start += lines * (end - column)
            while column < end:
                width = least(most_columns, end - column)
                tile, calls = width << 32 | lines, 1 if joined else lines
                # Turn -1 fills the buffers and the last turn empties them. The others update.
                for turn in range(-1, calls + 1):
                    for k in range(count):
                        stream = streams[k]
                        far = stream.corner + column * stream.step
                        indices = stream.indices + 8 * line if stream.indices != 0 else 0
                        far += line * stream.pitch if indices == 0 else 0
                        back, writes = turn == calls, stored >> stream.operand & 1
                        if 0 <= turn < calls and stream.buffer != 0:
                            addresses[stream.operand] = stream.buffer + turn * pitch * stream.size
                        elif 0 <= turn < calls:
                            position = words_at(indices)[turn] if indices != 0 else turn
                            addresses[stream.operand] = far + position * stream.pitch
                            ahead = turn + LINES_AHEAD
                            if ahead < calls and stream.pitch != width * stream.size:
                                ahead = words_at(indices)[ahead] if indices != 0 else ahead
                                reach = least(width * stream.size, PREFETCHED_BYTES) + LINE - 1
                                for offset in range(0, reach, LINE):
                                    prefetch(far + ahead * stream.pitch + offset)
                        elif stream.buffer != 0:
                            # Bounds for each column, for one, are the same in every tile.
                            fresh = far != stream.buffered_from or tile != last_tile or indices != 0
                            if writes or (fresh and not back):
                                _copy_tile(stream, far, indices, width, lines, pitch, back)
                            stream.buffered_from = far
                    if 0 <= turn < calls:
                        elements = width * lines if joined else width
                        invoke(kernel, (table.here, row.here, addresses.here, 0, elements, partial))
                column, last_tile = column + width, tile

    return walk
