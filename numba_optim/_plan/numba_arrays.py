"""Binding the arrays of a user's compiled function, which has no Python to fall back on."""

import math

import numpy as np
from numba import types

from .._base.arrays import Array
from .._kernels.formats import format_of, item_size
from .._kernels.jit import Builder, Context, Signature, Type, Value, divide, intrinsic, jitable
from .._kernels.operands import EXP_AVG, EXP_AVG_SQ, GRAD, PARAM
from .._kernels.records import WORD, words_at
from .._kernels.table import Row
from .buffer_binding import may_be_replaced, may_fold
from .describe import Description, word_at

_calloc = types.ExternalFunction("calloc", types.int64(types.int64, types.int64))
_free = types.ExternalFunction("free", types.void(types.int64))


@intrinsic
def _store(place: Type, words: Type) -> tuple[Signature, object]:
    def emit(context: Context, builder: Builder, _: Signature, args: list[Value]) -> None:
        if len(words):
            builder.store(args[1], builder.bitcast(args[0], args[1].type.as_pointer()))

    return types.void(place, words), emit


@intrinsic
def _format(array: Type) -> tuple[Signature, object]:
    stored = format_of(np.dtype(array.dtype.name))
    return types.int64(array), lambda *_: WORD(stored.code if stored else 0)


@intrinsic
def _data(array: Type) -> tuple[Signature, object]:
    def emit(context: Context, builder: Builder, _: Signature, args: list[Value]) -> Value:
        return builder.ptrtoint(context.make_array(array)(context, builder, args[0]).data, WORD)

    return types.int64(array), emit


@jitable
def describe_array(array: Array, found: Description) -> Description:
    found.address, found.format, found.ndim = _data(array), _format(array), array.ndim
    found.shape, found.strides = word_at(found[1]), word_at(found[1])[array.ndim]
    _store(found.shape, array.shape)
    _store(found.strides, array.strides)
    found.unit, found.on_host, found.trusted = 1, 1, 0
    return found


@jitable
def share_a_byte(row: Row) -> bool:
    """Whether a functional step would write a byte that another of its elements has."""
    # The elements that are written, in a hash table by the blocks of 16 bytes that they touch.
    bits = 4
    while 1 << bits < 12 * row.size:
        bits += 1
    memory = _calloc(2 << bits, 8)
    shared = memory == 0 or _find_shared_byte(
        row, words_at(memory), words_at(memory + (8 << bits)), bits
    )
    _free(memory)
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
