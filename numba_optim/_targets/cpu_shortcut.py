"""Repeating a CPU step without going through Python for each array.

A `Shortcut` remembers what the trees and the arrays looked like at a step that passed every
check. Compiled code compares the next step's objects with that, and runs only if nothing differs
but the gradients' addresses and values. It never raises: at any doubt it declines, and the
ordinary path either explains the problem or plans afresh.
"""

import ctypes
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from .._arrays import OBJECT_HEAD, View, host_view
from .._kernels import table
from .._kernels.jit import intrinsic, jitable
from .._kernels.lanes import call_llvm
from .._kernels.scalars import Hyper
from .._kernels.table import read_int, reader, record, write
from .._overlap import Territory
from .._result import TAKEN, StepResult
from .._trees import Node
from .compiling import python_function
from .cpu import VERDICT, VERDICT_OFFSET, Program, verdict
from .cpu_kernels import call, runner
from .planning import pack_hypers

# Offsets into CPython's objects and NumPy's PyArrayObject, both of them stable C interfaces.
TYPE = OBJECT_HEAD - 8
DATA, NDIM, SHAPE, STRIDES, _BASE, DTYPE, FLAGS = range(OBJECT_HEAD, OBJECT_HEAD + 56, 8)
WRITEABLE = 0x400
DTYPE_WORD = OBJECT_HEAD + 8  # a dtype's kind, character, byte order, a spare byte and number
DTYPE_MASK = int.from_bytes(b"\xff\xff\xff\x00\xff\xff\xff\xff", sys.byteorder, signed=True)
RELEASES_GIL = 2**15  # elements; for less, getting the GIL back could take longer than the step

LEAF, DICT, LIST, TUPLE = range(4)
PLAN = record("table decide nodes node_count arrays array_count gradients gradient_count"
              " spans span_count release dict list tuple ndarray none params")  # fmt: skip
# `key` is an object for a dict's child, else an index. `found` and `found_kind` are scratch.
NODE = record("parent key kind type length found found_kind")
# `layout` points to the shape, then the strides.
ARRAY = record("object node data dtype ndim layout cell low high")
plan_at, node_at, array_at = PLAN.at, NODE.at, ARRAY.at
NODE_BYTES, ARRAY_BYTES = NODE.dtype.itemsize, ARRAY.dtype.itemsize
read_int32 = reader(types.int32)


def _c_api(name: str, returns: bool = True) -> Any:
    """Make a jitable function that calls Python's C API with a tuple of words."""

    @intrinsic
    def function(typing: Any, arguments: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            word = ir.IntType(64)
            words = [builder.extract_value(args[0], k) for k in range(len(arguments))]
            # Numba declares some of these itself, with pointer types that a cast reconciles.
            kind = ir.FunctionType(word if returns else ir.VoidType(), [word] * len(words))
            if name in builder.module.globals:
                result = builder.call(
                    builder.bitcast(builder.module.globals[name], kind.as_pointer()), words
                )
            else:
                result = call_llvm(builder, name, kind.return_type, *words)
            return result if returns else word(0)

        return types.int64(arguments), emit

    return function


dict_item, list_item, tuple_item, length_of, release_gil = map(
    _c_api,
    ("PyDict_GetItem", "PyList_GetItem", "PyTuple_GetItem", "PyObject_Size", "PyEval_SaveThread"),
)
retain, let_go, acquire_gil = (
    _c_api(name, returns=False) for name in ("Py_IncRef", "Py_DecRef", "PyEval_RestoreThread")
)


@jitable
def _walk(plan: Any, root: int) -> bool:
    """Find the object at each node of a tree, if the tree has the planned shape."""
    for index in range(plan.node_count):
        node, found = node_at(plan.nodes + index * NODE_BYTES), root
        if index > 0:
            parent = node_at(plan.nodes + node.parent * NODE_BYTES)
            if parent.found_kind == DICT:
                found = dict_item((parent.found, node.key))
            elif parent.found_kind == LIST:
                found = list_item((parent.found, node.key))
            else:
                found = tuple_item((parent.found, node.key))
            if found == 0:
                return False
        node.found = found
        if node.kind != LEAF:
            found_type = read_int(found + TYPE)
            if found_type == node.type or (node.kind == DICT and found_type == plan.dict):
                node.found_kind = node.kind
            elif node.kind != DICT and found_type in (plan.list, plan.tuple):
                node.found_kind = LIST if found_type == plan.list else TUPLE
            else:
                return False
            if length_of((found,)) != node.length:
                return False
    return True


@jitable
def _looks_like(found: int, array: Any) -> bool:
    if read_int32(found + NDIM) != array.ndim:
        return False
    shape, strides = read_int(found + SHAPE), read_int(found + STRIDES)
    same = read_int(read_int(found + DTYPE) + DTYPE_WORD) & DTYPE_MASK == array.dtype
    for axis in range(array.ndim):
        same &= read_int(shape + 8 * axis) == read_int(array.layout + 8 * axis)
        same &= read_int(strides + 8 * axis) == read_int(array.layout + 8 * (array.ndim + axis))
    return bool(same)


@jitable
def _touches_written_memory(plan: Any, low: int, high: int) -> bool:
    first, last = 0, plan.span_count  # bisect for the first span that ends after `low`
    while first < last:
        middle = (first + last) >> 1
        if read_int(plan.spans + 16 * middle + 8) <= low:
            first = middle + 1
        else:
            last = middle
    return bool(low < high and first < plan.span_count and read_int(plan.spans + 16 * first) < high)


def _checked_step(address: int, grads: int, flat: bool, run: int, parts: int) -> int:
    """Run the step and return 0, or return 1. If `flat`, `grads` is a list of the leaves."""
    plan = plan_at(address)
    if not _walk(plan, plan.params):
        return 1
    for index in range(plan.array_count):
        array = array_at(plan.arrays + index * ARRAY_BYTES)
        if array.node >= 0 and (
            node_at(plan.nodes + array.node * NODE_BYTES).found != array.object
            or read_int32(array.object + FLAGS) & WRITEABLE == 0
        ):
            return 1
        if read_int(array.object + DATA) != array.data or not _looks_like(array.object, array):
            return 1
    if not flat and not _walk(plan, grads):
        return 1
    for index in range(plan.gradient_count):
        array = array_at(plan.gradients + index * ARRAY_BYTES)
        found = (
            list_item((grads, index))
            if flat
            else node_at(plan.nodes + array.node * NODE_BYTES).found
        )
        array.object = found
        if array.cell == 0:
            if found != plan.none:
                return 1
            continue
        if read_int(found + TYPE) != plan.ndarray or not _looks_like(found, array):
            return 1
        data = read_int(found + DATA)
        if data != array.data and _touches_written_memory(
            plan, data + array.low, data + array.high
        ):
            return 1
        write(array.cell, data)

    # While the GIL is away, another thread could drop the last reference to a gradient.
    held = plan.gradient_count * plan.release
    for index in range(held):
        retain((array_at(plan.gradients + index * ARRAY_BYTES).object,))
    thread = release_gil(()) if plan.release else 0
    call(run, (plan.table, plan.decide, parts))
    if plan.release:
        acquire_gil((thread,))
    for index in range(held):
        let_go((array_at(plan.gradients + index * ARRAY_BYTES).object,))
    return 0


def _kind(node: Node) -> int | None:
    """None for what only Python can index: a container, or a key, with behaviour of its own."""
    if node.children is None:
        return LEAF
    for kind, plain in ((DICT, dict), (LIST, list), (TUPLE, tuple)):
        methods = ("__getitem__", "__len__", "__contains__")
        if all(getattr(type(node.value), m) is getattr(plain, m) for m in methods):
            return kind if all(type(key) in (str, int) for key in node.children) else None
    return None


def list_nodes(root: Node) -> list[tuple[int, ...]] | None:
    """The tree's `NODE` records, parents first, or None if compiled code cannot walk it."""
    nodes: list[tuple[int, ...]] = []
    pending = [(root, 0, 0)]
    while pending:
        node, parent, key = pending.pop()
        kind, children = _kind(node), node.children or {}
        if kind is None:
            return None
        pending += [
            (child, len(nodes), id(k) if kind == DICT else k)
            for k, child in reversed(children.items())
        ]
        nodes.append((parent, key, kind, id(type(node.value)), len(children), 0, 0))
    return nodes


class Shortcut:
    """The compiled checks for one `Program`. The parameters' tree and arrays must outlive it."""

    def __init__(
        self,
        program: Program,
        root: Node,
        nodes: list[tuple[int, ...]],
        params: Sequence[View],
        bases: Sequence[View],
        written: Sequence[Territory],
    ) -> None:
        step = program.step
        self._measure, self._hypers, self._memory = step.measure, step.hypers, program.memory.data
        self._threads = program.threads
        self._serial = runner(False) if program.threads.mode == "serial" else 0
        self._call = python_function(_checked_step, "int64(int64, int64, boolean, int64, int64)")

        gradients: dict[int, Any] = {job.slot: job.operands[table.GRAD] for job in step.jobs}
        watched = [*params, *bases]
        layouts = np.array(
            [n for v in (*watched, *gradients.values()) for n in (*v.shape, *v.strides)] + [0],
            np.int64,
        )
        next_layout = host_view(layouts).address

        def describe(view: View) -> tuple[int, int, int]:
            nonlocal next_layout
            word = ctypes.c_int64.from_address(id(view.dtype) + DTYPE_WORD).value & DTYPE_MASK
            next_layout += 16 * len(view.shape)
            return word, len(view.shape), next_layout - 16 * len(view.shape)

        leaves = [index for index, node in enumerate(nodes) if node[2] == LEAF]
        arrays = [
            (id(view.owner), node, view.address, *describe(view), 0, 0, 0)
            for view, node in zip(watched, leaves + [-1] * len(bases), strict=True)
        ]
        first_cell = program.address + program.table.rows_offset + 8 * table.GRAD
        cells = {
            slot: first_cell + k * table.ROW_BYTES for k, slot in enumerate(program.table.slots)
        }
        expected = [(0, node, 0, 0, 0, 0, 0, 0, 0) for node in leaves]
        for slot, view in gradients.items():
            # At its parameter's address, a gradient with this layout is exactly that parameter.
            own = params[slot].address
            own = own if view._replace(address=own).same_elements(params[slot]) else -1
            low, high = (end - view.address for end in view.extent)
            expected[slot] = (0, leaves[slot], own, *describe(view), cells[slot], low, high)
        spans = sorted(span for t in written for span in zip(t.starts, t.stops, strict=True))

        blocks = [np.array(block, np.int64) for block in (nodes, arrays, expected, spans)]
        plan = np.array(
            [
                program.address, program.decide,
                *(word for block in blocks for word in (host_view(block).address, len(block))),
                program.table.elements >= RELEASES_GIL,
                *map(id, (dict, list, tuple, np.ndarray, None, root.value)),
            ],
            np.int64,
        )  # fmt: skip
        self._address = host_view(plan).address
        # Not the gradients: their addresses are written anew before each run.
        kept = [view for job in step.jobs for k, view in enumerate(job.operands) if k != table.GRAD]
        self._alive = (
            plan,
            blocks,
            layouts,
            root,
            watched,
            [view for view in kept if view],
            step.counts,
        )

    def run(
        self,
        grads: Any,
        flat: bool,
        hypers: list[Hyper],
        grad_scale: float,
        found_inf: bool,
        on_overflow: Any,
    ) -> StepResult | None:
        """Take the step, or return None having changed nothing."""
        if hypers is not self._hypers:
            packed = pack_hypers(hypers)
            self._hypers = []  # in case Ctrl-C lands between the next two lines
            self._memory[table.HEADER_BYTES : table.HEADER_BYTES + len(packed)] = packed
            self._hypers = hypers
        VERDICT.pack_into(self._memory, VERDICT_OFFSET, found_inf, grad_scale, 0.0)
        if self._serial:
            declined = self._call(self._address, id(grads), flat, self._serial, 1)
        else:
            declined = self._threads.launch(self._call, self._address, id(grads), flat)
        if declined:
            return None
        if self._measure or found_inf:
            return verdict(self._memory, self._measure, on_overflow)
        return TAKEN
