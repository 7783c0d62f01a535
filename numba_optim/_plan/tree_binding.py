"""The compiled half of binding a tree of gradients to an optimizer's plan."""

import inspect
from collections.abc import Mapping

from .._base.trees import Node, is_container
from .._kernels.jit import jitable
from .._kernels.operands import PARAM
from .._kernels.records import Record, accessor, record, words_at
from .._kernels.table import Row, table_at
from .._native import objects as py
from .._native.compiling import Lazy, call
from .binding import (
    AS_LEAVES,
    OTHER_PARAMS,
    OTHER_TREE,
    PARAMS_CHECKED,
    Binding,
    bind_gradient,
    hand_over,
    note,
)
from .describe import FAILED, FINE, REJECTED, Description, describe, new_description
from .geometry import select_all
from .patches import patch_binder, patch_type
from .sparse import sparse_binder, sparse_type

DICT, LIST, TUPLE, MAPPING, DATACLASS, OTHER = range(6)
_attribute_error = py.identity("AttributeError", AttributeError)
REJECTION = object()
held_marker = py.identity("rejection", REJECTION)


@record
class Container(Record):
    kind: int
    type: int
    place: int  # in the list that a walk fills, which has the leaves first
    length: int  # its children are the next so many


@record
class Child(Record):
    key: int  # an index in a sequence, else an object
    place: int
    setting: int  # if it is no parameter, the object that stands there


@record
class Watched(Record):
    """A parameter, or after them an array that owns some parameters' memory."""

    object: int
    address: int
    size: int


@record
class Tree(Record):
    binding: Binding
    params: int  # the object
    root: int  # its place
    containers: Container  # parents first
    container_count: int
    children: Child
    watched: Watched
    watched_count: int


tree_at = accessor(Tree)


def _kind(node: Node) -> int:
    """OTHER for a container with behaviour of its own, which only Python indexes."""
    for kind, plain in ((DICT, dict), (LIST, list), (TUPLE, tuple)):
        methods = ("__getitem__", "__len__", "__contains__")
        if all(getattr(type(node.value), m, None) is getattr(plain, m) for m in methods):
            return kind if all(type(key) in (str, int) for key in node.children or ()) else MAPPING
    if isinstance(node.value, Mapping):
        return MAPPING
    if isinstance(node.value, list | tuple):
        return OTHER
    # Fields are read as they are stored, since a class such as equinox's looks them up in Python.
    fields = (node.children or {}).items()
    stored = all(
        inspect.getattr_static(node.value, k, None) is child.value
        or not hasattr(node.value, "__dict__")
        for k, child in fields
    )
    return DATACLASS if stored else OTHER


def lay_out(root: Node, tree: Tree) -> object:
    """Describe the shape of the parameters' tree. Returns memory that must outlive `tree`."""
    nodes = [root]
    for node in nodes:
        nodes += (node.children or {}).values()
    branches = [node for node in nodes if node.children is not None and is_container(node.value)]
    places = {id(node): place for place, node in enumerate([*root.leaves(), *branches])}
    containers, children = (Container * (len(branches) + 1))(), (Child * len(nodes))()
    supply = iter(children)
    for number, node in enumerate(branches):
        kind, members = _kind(node), node.children or {}
        containers[number] = Container(kind, id(type(node.value)), places[id(node)], len(members))
        for (key, member), child in zip(members.items(), supply, strict=False):
            child.key = key if kind in (LIST, TUPLE, OTHER) else id(key)
            child.place, child.setting = (
                places.get(id(member), 0),
                id(member.value) * (id(member) not in places),
            )
    tree.params, tree.root, tree.container_count = id(root.value), places[id(root)], len(branches)
    tree.containers, tree.children = containers[0], children[0]
    return containers, children


@jitable
def _item(container: int, kind: int, key: int) -> int:
    """A new reference, or 0."""
    if kind == DATACLASS or kind == MAPPING:
        if kind == MAPPING:
            return py.item_of(container, key) if py.contains(container, key) > 0 else 0
        item = py.stored_attribute(container, key)
        if item == 0 and py.raised_a(_attribute_error()) != 0:
            py.clear_error()
        return item
    if kind == LIST:
        item = words_at(py.list_at(container).items)[key]
    else:
        item = py.dict_item(container, key) if kind == DICT else py.tuple_item(container, key)
    py.retain(item)
    return item


@jitable
def _walk_tree(address: int, root: int) -> int:
    """A new list of the objects in a tree, or 0 if the tree does not have the planned shape."""
    tree = tree_at(address)
    held = py.new_list(table_at(tree.binding.table).row_count + tree.container_count)
    if held == 0:
        return 0
    items, child = words_at(py.list_at(held).items), tree.children
    py.retain(root)
    items[tree.root] = root
    for index in range(tree.container_count):
        planned = tree.containers[index]
        container, kind = items[planned.place], planned.kind
        found = py.object_at(container).type
        if found != planned.type:  # a plain container stands for any of its kind
            if found == py.dict_type():
                kind = (
                    MAPPING
                    if kind == MAPPING
                    else DICT
                    if kind == DICT or kind == DATACLASS
                    else OTHER
                )
            elif kind == LIST or kind == TUPLE:
                kind = (
                    LIST
                    if found == py.list_type()
                    else TUPLE
                    if found == py.tuple_type()
                    else OTHER
                )
            else:
                kind = OTHER
        absent = container == py.none()  # which stands for all that is below it
        whole = (
            absent
            or kind == DATACLASS
            or (kind != OTHER and py.length_of(container) == planned.length)
        )
        for _ in range(planned.length):
            if not whole:
                break
            if absent:
                py.retain(container)
            item = container if absent else _item(container, kind, child.key)
            whole = item != 0
            if child.setting == 0:
                items[child.place] = item
            else:
                whole = item == child.setting or item == py.none()
                py.release(item)
            child = child[1]
        if not whole:
            py.release(held)
            return 0
    return held


@jitable
def _is_param(row: Row, found: Description) -> bool:
    same = found.writable != 0 and found.ndim == row.ndim and found.format == row.formats[PARAM]
    for k in range(row.ndim if same else 0):
        axis = row.layout[k]
        same &= words_at(found.shape)[k] == axis.length
        same &= words_at(found.strides)[k] * found.unit == axis.strides[PARAM] or axis.length == 1
    return same


@jitable
def _check_params(tree: Tree, found: Description) -> int:
    """Whether the parameters are still the same arrays, over the same memory."""
    table = table_at(tree.binding.table)
    held, status = _walk_tree(tree.here, tree.params), FINE
    if held == 0:
        return OTHER_PARAMS
    for index in range(tree.watched_count):
        watched = tree.watched[index]
        status = describe(watched.object, found)
        if status != FINE:
            break
        if index < table.row_count:
            same = words_at(py.list_at(held).items)[index] == watched.object
            same = same and _is_param(table.rows[index], found)
        else:
            size = 1
            for k in range(found.ndim):
                size *= words_at(found.shape)[k]
            same = size == watched.size
        if not same or found.address != watched.address:
            status = REJECTED
            break
    py.release(held)
    return OTHER_PARAMS if status == REJECTED else status


def _bind_tree(self: int, arguments: int, count: int) -> int:
    """`(grads, grad_scale, found_inf, mode)`. The slots of rejected leaves end up in the answer."""
    tree, given, found = tree_at(py.int_value(self)), words_at(arguments), new_description()
    binding, grads, mode = tree.binding, given[0], py.int_value(given[3])
    table = table_at(binding.table)
    if mode & AS_LEAVES:
        py.retain(grads)
    held = grads if mode & AS_LEAVES else _walk_tree(tree.here, grads)
    status = FINE if mode & PARAMS_CHECKED or py.raised() != 0 else _check_params(tree, found)
    if py.raised() != 0:
        py.release(held)
        return 0
    if held == 0:
        held, status = py.new_list(0), OTHER_TREE
    table.ticket += 1
    for slot in range(table.row_count if status == FINE else 0):
        row, leaf = table.rows[slot], words_at(py.list_at(held).items)[slot]
        if leaf == py.none():
            row.active = row.size = 0
            continue
        kind = py.object_at(leaf).type
        if kind == sparse_type() or kind == patch_type():
            outcome = sparse_binder() if kind == sparse_type() else patch_binder()
            outcome = (
                outcome if outcome < 0 else call(outcome, (binding.here, row.here, leaf, held))
            )
        else:
            select_all(row)
            outcome = describe(leaf, found)
            outcome = bind_gradient(binding, row, found) if outcome == FINE else outcome
        if outcome == REJECTED:  # the marker tells its slot from a patch's integer index
            outcome = (
                REJECTED if note(held, slot) and py.append(held, held_marker()) == 0 else FAILED
            )
        status = status if outcome == FINE else outcome
        if outcome < 0 or outcome == FAILED:
            break
    return hand_over(binding, status, held, given[1], given[2], mode) if held != 0 else 0


bind_tree = Lazy(_bind_tree)
