"""All that the package assumes about the insides of CPython's and NumPy's objects."""

import ctypes
import functools
import os
import platform
import struct
import sysconfig
from collections.abc import Callable
from ctypes import c_int32, c_uint8
from typing import Annotated, Any

import numpy as np
from numba import types

from .jit import jitable
from .machine_code import Lazy, immortal, memcmp, symbol
from .process import python_api
from .records import Record, accessor, record, words_at

HEAD = object.__basicsize__
FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
Head = Annotated[list[int], c_uint8 * (HEAD - 8)]
Int32 = Annotated[list[int], c_int32 * 1]
WRITEABLE, FASTCALL = 0x400, 0x80  # a flag of an array, and one of a C function


@record
class Object(Record):
    """Any object. A float's value follows, be it Python's or NumPy's."""

    head: Head
    type: int


@record
class List(Record):
    head: Head
    type: int
    length: int
    items: int


@record
class Ndarray(Record):
    head: Head
    type: int
    data: int
    ndim: Int32
    shape: int
    strides: int
    base: int
    dtype: int
    flags: Int32


@record
class Dtype(Record):
    head: Head
    type: int
    scalar_type: int
    kind_character_order: Annotated[list[int], c_uint8 * 4]
    number: Int32


_object_at, _list_at = accessor(Object), accessor(List)
ndarray_at, dtype_at = accessor(Ndarray), accessor(Dtype)


@jitable
def type_of(value: int) -> int:
    return _object_at(value).type


@jitable
def items_of(a_list: int) -> list[int]:
    return words_at(_list_at(a_list).items)


def _word(address: int) -> int:
    return ctypes.c_int64.from_address(address).value


def _as_assumed() -> bool:
    """Compare the layouts above with real objects, in an order that never follows a bad pointer."""
    array, items = np.zeros((2, 3), ">f4").T[::2], [None, Ellipsis]
    seen, dtype = Ndarray.from_address(id(array)), Dtype.from_address(id(array.dtype))
    listed, floats = List.from_address(id(items)), (1.5, np.float64(1.5), np.float32(1.5))
    return (
        (seen.type, seen.data, seen.ndim[0]) == (id(np.ndarray), array.ctypes.data, 2)
        and (seen.base, seen.dtype) == (id(array.base), id(array.dtype))
        and seen.flags[0] & WRITEABLE == array.flags.num & WRITEABLE != 0
        and (_word(seen.shape + 8), _word(seen.strides + 8)) == (2, 12)
        and (dtype.kind_character_order[2], dtype.number[0]) == (ord(">"), array.dtype.num)
        and listed.length == 2
        and dict.__basicsize__ == HEAD + 32
        and _word(listed.items + 8) == id(Ellipsis)
        and all(
            ctypes.string_at(id(x) + HEAD, np.array(x).itemsize) == np.array(x).tobytes()
            for x in floats
        )
    )


@functools.cache
def layout_problem() -> str | None:
    """Why compiled code cannot read this interpreter's objects, or None if it can."""
    if platform.python_implementation() == "CPython" and _as_assumed():
        return None
    return (
        f"{platform.python_implementation()} {platform.python_version()} with NumPy "
        f"{np.__version__} lays out its objects in a way that this release does not know; "
        "upgrade numba_optim, or use an earlier CPython or NumPy"
    )


def data_address(array: np.ndarray[Any, Any]) -> int:
    return array.ctypes.data if layout_problem() else Ndarray.from_address(id(array)).data


def _c_api(name: str, count: int, result: object = types.int64) -> Callable[..., int]:
    return types.ExternalFunction(name, result(*[types.int64] * count))  # type: ignore[operator]


# Python's C API, on addresses. These return a borrowed reference:
dict_item, tuple_item = _c_api("PyDict_GetItem", 2), _c_api("PyTuple_GetItem", 2)
# Those of the rest that return an object give a new reference, or 0 with an exception set:
new_list, new_int = _c_api("PyList_New", 1), _c_api("PyLong_FromLongLong", 1)
new_bytearray, attribute = _c_api("PyByteArray_FromStringAndSize", 2), _c_api("PyObject_GetAttr", 2)
item_of, contains = _c_api("PyObject_GetItem", 2), _c_api("PySequence_Contains", 2, types.int32)
stored_attribute = _c_api("PyObject_GenericGetAttr", 2)
copy_dict, slice_list = _c_api("PyDict_Copy", 1), _c_api("PyList_GetSlice", 3)
new_memoryview = _c_api("PyMemoryView_FromObject", 1)
is_subtype = _c_api("PyType_IsSubtype", 2, types.int32)
call_method = _c_api("PyObject_VectorcallMethod", 4)
retain, release = _c_api("Py_IncRef", 1, types.void), _c_api("Py_DecRef", 1, types.void)
append, length_of = _c_api("PyList_Append", 2, types.int32), _c_api("PyObject_Size", 1)
int_value, bytes_of = _c_api("PyLong_AsLongLong", 1), _c_api("PyBytes_AsString", 1)
bytearray_start = _c_api("PyByteArray_AsString", 1)
get_buffer = _c_api("PyObject_GetBuffer", 3, types.int32)
release_buffer = _c_api("PyBuffer_Release", 1, types.void)
raised, clear_error = _c_api("PyErr_Occurred", 0), _c_api("PyErr_Clear", 0, types.void)
raised_a = _c_api("PyErr_ExceptionMatches", 1, types.int32)
unpack_slice = _c_api("PySlice_Unpack", 4, types.int32)
clip_slice, index_value = _c_api("PySlice_AdjustIndices", 4), _c_api("PyNumber_AsSsize_t", 2)
set_attribute = _c_api("PyObject_SetAttr", 3, types.int32)
take_gil = _c_api("PyGILState_Ensure", 0, types.int32)
give_gil = _c_api("PyGILState_Release", 1, types.void)
fetch_error = _c_api("PyErr_Fetch", 3, types.void)
normalise_error = _c_api("PyErr_NormalizeException", 3, types.void)
set_error = _c_api("PyErr_SetObject", 2, types.void)
call_soon = _c_api("Py_AddPendingCall", 2, types.int32)

_NAME = immortal(ctypes.create_string_buffer(b"compiled_step"))


def identity(name: str, value: object) -> Callable[[], int]:
    """Make a jitable function that gives the address of an object."""
    return symbol(name, id(immortal(value)))


none, true, false, dict_type, list_type, tuple_type, float_type, int_type, ndarray_type = (
    identity(getattr(value, "__name__", str(value)), value)
    for value in (None, True, False, dict, list, tuple, float, int, np.ndarray)
)


def environment_has(name: str) -> Callable[[], bool]:
    """Make a jitable function that tells whether a variable is in `os.environ`.

    C's `getenv` would not do: Windows has several copies of it, and it is not thread-safe.
    """
    variables = identity("environment", getattr(os.environ, "_data", os.environ))
    key = identity(name, getattr(os.environ, "encodekey", str)(name))
    return jitable(lambda: contains(variables(), key()) != 0)


def capsule_address(capsule: object, name: bytes) -> int:
    return int(python_api("PyCapsule_GetPointer", 2)(id(capsule), name))


class Snapshot:
    """A copy of the memory of a list of dicts. With it, code without the GIL can notice an edit."""

    def __init__(self, dicts: list[Any]) -> None:
        self._kept = [(each, [*each.items()]) for each in dicts if isinstance(each, dict)]
        # Each container holds a pointer to its items, whose size `__sizeof__` includes.
        places = [(id(dicts) + HEAD, 16), (List.from_address(id(dicts)).items, 8 * len(dicts))]
        for each, _ in self._kept:
            pointer = id(each) + dict.__basicsize__ - 16
            size = dict.__sizeof__(each) - type(each).__basicsize__
            places += [(pointer, 8), (_word(pointer), size)]
        parts = [struct.pack("2q", *place) + ctypes.string_at(*place) for place in places]
        self._copy = ctypes.create_string_buffer(b"".join(parts) + bytes(8))
        self.address = ctypes.addressof(self._copy)

    def has_changed(self) -> bool:
        return _change_finder.call(self.address) != 0


@jitable
def has_changed(snapshot: int) -> bool:
    """A pointer is compared before what it points to, which may have been freed if it differs."""
    words = words_at(snapshot)
    while words[0] != 0:
        if memcmp(words[0], snapshot + 16, words[1]) != 0:
            return True
        snapshot += 16 + words[1]
        words = words_at(snapshot)
    return False


_change_finder = Lazy(has_changed)


@record
class MethodDefinition(Record):
    name: int
    function: int
    flags: Int32
    doc: int


@functools.cache
def _definition(function: Lazy) -> MethodDefinition:
    return immortal(MethodDefinition(ctypes.addressof(_NAME), function.address(), (FASTCALL,)))


def builtin(function: Lazy, address: int) -> Callable[..., Any]:
    """Let Python call `function(self, arguments, count)` with objects, as it calls its own C.

    That is several times cheaper than a Numba wrapper or ctypes. `self` is `address`, as an int.
    """
    new = python_api("PyCFunction_NewEx", 3, ctypes.py_object)
    return new(_definition(function).here, id(address), None)


@jitable
def hold(held: int, value: int) -> int:
    """Let the list `held` own a new reference, which may be 0. Gives the object, or 0."""
    kept = value != 0 and append(held, value) == 0
    release(value)
    return value if kept else 0
