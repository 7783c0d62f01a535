"""Binding the arrays of a user's compiled function, which has no Python to fall back on."""

import math

import numpy as np
from numba import types
from numba.core import cgutils

from .._kernels.formats import format_of, item_size
from .._kernels.jit import Site, Type, Value, divide, intrinsic, jitable
from .._kernels.operands import EXP_AVG, EXP_AVG_SQ, GRAD, PARAM
from .._kernels.records import WORD, words_at
from .._kernels.table import Row
from .._native.compiling import calloc, free
from .buffer_binding import may_be_replaced, may_fold
from .describe import Description


def stack_words(site: Site, words: list[Value]) -> Value:
    """Emit the address of a copy of them."""
    room = cgutils.alloca_once_value(site.builder, cgutils.pack_array(site.builder, words))
    return site.builder.ptrtoint(room, WORD)


def pack_description(site: Site, kind: Type, value: Value) -> Value:
    """Emit the address of an array's or a number's packed `Description`, on the stack."""
    builder, axes = site.builder, []
    if isinstance(kind, types.Array):
        array = site.context.make_array(kind)(site.context, builder, value)
        for each in (array.shape, array.strides):
            axes += cgutils.unpack_tuple(builder, each)
        data, kind = array.data, kind.dtype
    else:
        data = cgutils.alloca_once_value(builder, value)
    code = format_of(np.dtype(kind.name)).code  # type: ignore[union-attr]
    _, *head = np.frombuffer(bytes(Description(0, code, len(axes) // 2, on_host=1)), np.int64)
    return stack_words(site, [builder.ptrtoint(data, WORD), *map(WORD, map(int, head)), *axes])


@intrinsic(types.void)
def keep_alive(site: Site, value: Value) -> None:
    """Numba would free an array after the last use that it can see."""


@intrinsic(types.int64)
def packed(site: Site, array: Value) -> Value:
    return pack_description(site, site.kinds[0], array)


@jitable
def share_a_byte(row: Row) -> bool:
    """Whether a functional step would write a byte that another of its elements has."""
    # The elements that are written, in a hash table by the blocks of 16 bytes that they touch.
    bits = 4
    while 1 << bits < 12 * row.size:
        bits += 1
    memory = calloc(2 << bits, 8)
    starts, stops = words_at(memory), words_at(memory + (8 << bits))
    shared = memory == 0 or _find_shared_byte(row, starts, stops, bits)
    free(memory)
    return shared


@jitable
def _find_shared_byte(row: Row, starts: list[int], stops: list[int], bits: int) -> bool:
    for operand in (PARAM, EXP_AVG, EXP_AVG_SQ, GRAD):
        if operand == GRAD and may_be_replaced(row, GRAD, PARAM):
            break
        for element in range(row.size):
            start, rest = row.addresses[operand], element
            for k in range(row.ndim):
                rest, place = divide(rest, row.layout[k].length)
                start += place * row.layout[k].strides[operand]
            stop = start + item_size(row.formats[operand])
            for block in range(start >> 4, (stop - 1 >> 4) + 1):
                entry = block * 0x1E37_79B9_7F4A_7C15 >> 64 - bits & (1 << bits) - 1
                while stops[entry] != 0:
                    if starts[entry] < stop and start < stops[entry]:
                        return True
                    entry = entry + 1 & (1 << bits) - 1
                if operand != GRAD:
                    starts[entry], stops[entry] = start, stop
    return False


@jitable
def interleaved(row: Row) -> bool:
    """Whether the arrays are different columns of one table, which is quick to find out."""
    period = 0
    for k in range(row.ndim):
        for operand in (PARAM, GRAD, EXP_AVG, EXP_AVG_SQ):
            period = math.gcd(period, row.layout[k].strides[operand])
    for first in (PARAM, EXP_AVG, EXP_AVG_SQ):
        for second in (PARAM, GRAD, EXP_AVG, EXP_AVG_SQ):
            ahead = (row.addresses[second] - row.addresses[first]) % (period + (period == 0))
            fits = item_size(row.formats[first]) <= ahead <= period - item_size(row.formats[second])
            if may_fold(row, first) if first == second else not fits:
                return False
    return True
