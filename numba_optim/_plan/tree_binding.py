"""The compiled half of binding a tree of gradients to an optimizer's plan."""

import inspect
from collections.abc import Mapping

from .._base.trees import Node, is_container
from .._kernels.jit import jitable
from .._kernels.operands import PARAM
from .._kernels.records import Record, accessor, record, words_at
from .._kernels.table import Row
from .._native import objects as py
from .._native.compiling import Lazy, call_lazy
from . import binding as shared
from .binding import AS_LEAVES, OTHER_PARAMS, OTHER_TREE, PARAMS_CHECKED, Binding
from .describe import FINE, REJECTED, Description, describe, excuse, new_description
from .geometry import select_all
from .patches import patch_binder, patch_type
from .sparse import sparse_binder, sparse_type

DICT, LIST, TUPLE, MAPPING, DATACLASS, OTHER = range(6)
LEFT_TO_PYTHON = -1  # as `Row.active`
_attribute_error = py.identity("AttributeError", AttributeError)


@record
class Container(Record):
    kind: int
    type: int
    place: int  # in the list that a walk fills, which has the leaves first
    length: int  # its children are the next so many


@record
class Child(Record):
    key: int  # an index in a sequence, else an object
    place: int  # negative for a setting, which is no parameter and holds none
    object: int  # that stands there in the parameters' tree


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
    stored = all(inspect.getattr_static(node.value, k, None) is c.value for k, c in fields)
    return DATACLASS if stored or not hasattr(node.value, "__dict__") else OTHER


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
            child.place, child.object = places.get(id(member), -1), id(member.value)
    tree.params, tree.root, tree.container_count = id(root.value), places[id(root)], len(branches)
    tree.containers, tree.children = containers[0], children[0]
    return containers, children


@jitable
def _kind_found(container: int, planned: Container) -> int:
    """A plain container stands for any of its kind."""
    found, kind = py.type_of(container), planned.kind
    if found == planned.type or (found == py.dict_type() and kind == MAPPING):
        return kind
    if kind == LIST or kind == TUPLE:
        return LIST if found == py.list_type() else TUPLE if found == py.tuple_type() else OTHER
    return DICT if found == py.dict_type() and kind != OTHER else OTHER


@jitable
def _item(container: int, kind: int, key: int, held: int) -> int:
    """0 if there is none. What is made on request is kept in `held`."""
    if kind == LIST:
        return py.items_of(container)[key]
    if kind < MAPPING:
        return py.dict_item(container, key) if kind == DICT else py.tuple_item(container, key)
    if kind == MAPPING:
        item = py.item_of(container, key) if py.contains(container, key) > 0 else 0
    else:
        item = py.stored_attribute(container, key)
        if item == 0:
            excuse(_attribute_error())
    return shared.keep(held, item)


@jitable
def _walk_tree(tree: Tree, root: int, first_new: int) -> int:
    """A new list of the objects in a tree, or 0 if the tree does not have the planned shape.

    Those before place `first_new` must be the planned objects themselves, and are left out.
    """
    held = py.new_list(tree.binding.table.row_count + tree.container_count)
    if held == 0:
        return 0
    py.retain(root)
    child, py.items_of(held)[tree.root] = tree.children, root
    for index in range(tree.container_count):
        planned = tree.containers[index]
        container, left = py.items_of(held)[planned.place], planned.length
        kind, absent = _kind_found(container, planned), container == py.none()
        sized = kind == DATACLASS or (kind != OTHER and py.length_of(container) == left)
        while left > 0 and (sized or absent):  # None stands for all that is below it
            item = container if absent else _item(container, kind, child.key, held)
            if child.place >= first_new and item != 0:
                py.retain(item)
                py.items_of(held)[child.place] = item
            elif item != child.object and (item != py.none() or child.place >= 0):
                break
            child, left = child[1], left - 1
        if left > 0 or not (sized or absent):
            py.release(held)
            return 0
    return held


@jitable
def _is_param(row: Row, found: Description) -> bool:
    same = found.writable != 0 and found.ndim == row.ndim and found.format == row.formats[PARAM]
    k = found.ndim
    while same and k > 0:
        k -= 1
        axis, length = row.layout[k], words_at(found.shape)[k]
        same = length == axis.length
        same &= words_at(found.strides)[k] == axis.strides[PARAM] or length == 1
    return same


@jitable
def _check_params(tree: Tree, found: Description) -> int:
    """Whether the parameters are still the same arrays, over the same memory."""
    table, index = tree.binding.table, 0
    held = _walk_tree(tree, tree.params, table.row_count)
    py.release(held)
    same = held != 0
    while same and index < tree.watched_count:
        watched = tree.watched[index]
        status = describe(watched.object, found)
        if status != FINE:
            return OTHER_PARAMS if status == REJECTED else status
        if index < table.row_count:
            same = _is_param(table.rows[index], found)
        else:
            size = 1
            for k in range(found.ndim):
                size *= words_at(found.shape)[k]
            same = size == watched.size
        same, index = same and found.address == watched.address, index + 1
    return FINE if same else OTHER_PARAMS


@jitable
def _bind_leaves(binding: Binding, held: int, found: Description) -> int:
    row, slot, status = binding.table.rows, 0, FINE
    while slot < binding.table.row_count:
        leaf, outcome = py.items_of(held)[slot], FINE
        kind = py.type_of(leaf)
        if leaf == py.none():
            row.active = row.size = 0
        elif kind == sparse_type() or kind == patch_type():
            function = sparse_binder() if kind == sparse_type() else patch_binder()
            outcome = call_lazy(function, (binding.here, row.here, leaf, held))
        else:
            select_all(row)
            outcome = describe(leaf, found)
            outcome = shared.bind_gradient(binding, row, found) if outcome == FINE else outcome
        if outcome == REJECTED:
            row.active, status = LEFT_TO_PYTHON, REJECTED
        elif outcome != FINE:
            return outcome
        row, slot = row[1], slot + 1
    return status


def _bind_tree(self: int, arguments: int, count: int) -> int:
    """`(grads, grad_scale, found_inf, mode)`."""
    tree, given, found = tree_at(py.int_value(self)), words_at(arguments), new_description()
    binding, grads, mode = tree.binding, given[0], py.int_value(given[3])
    if mode & AS_LEAVES:
        py.retain(grads)
    held = grads if mode & AS_LEAVES else _walk_tree(tree, grads, 0)
    status = FINE if mode & PARAMS_CHECKED or py.raised() != 0 else _check_params(tree, found)
    if py.raised() != 0:
        py.release(held)
        return 0
    if held == 0:
        held, status = py.new_list(0), OTHER_TREE
    if status == FINE:
        status = shared.open_step(binding.table, given[1] != py.none(), mode)
    if status == FINE:
        status = _bind_leaves(binding, held, found)
    return shared.hand_over(binding, status, held, given[1], given[2]) if held != 0 else 0


bind_tree = Lazy(_bind_tree)
