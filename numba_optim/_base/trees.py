"""Nested dicts, lists and tuples: their shape, and the names of their leaves."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

MAX_DEPTH = 100
LONE_NAME = "param"


class Node(NamedTuple):
    """A container with its children by key or index, or a leaf."""

    name: str
    value: Any
    children: "dict[Any, Node] | None"

    def leaves(self) -> Iterator["Node"]:
        if self.children is None:
            yield self
        else:
            for child in self.children.values():
                yield from child.leaves()


def outline(tree: Any, is_leaf: Callable[[Any], bool] = lambda value: False) -> Node:
    """Record the shape of `tree`."""

    def visit(value: Any, path: tuple[str, ...]) -> Node:
        if len(path) > MAX_DEPTH:
            raise ValueError(
                f"the tree at '{'/'.join(path[:4])}/...' contains itself or is nested more than "
                f"{MAX_DEPTH} deep; flatten it"
            )
        name = "/".join(path) if path else LONE_NAME
        if not isinstance(value, dict | list | tuple) or is_leaf(value):
            return Node(name, value, None)
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return Node(name, value, {key: visit(child, (*path, str(key))) for key, child in items})

    return visit(tree, ())


def match(root: Node, tree: Any, what: str) -> list[Any]:
    """The leaves of `tree`, in the order of the outline. None stands for all that is below it."""
    leaves: list[Any] = []
    _collect(root, tree, leaves, root, what)
    return leaves


# Not a closure: a recursive one is a cycle, and would keep the arrays until garbage is collected.
def _collect(node: Node, value: Any, leaves: list[Any], root: Node, what: str) -> None:
    children = node.children
    if children is None:
        leaves.append(value)
    elif value is None:
        leaves.extend(None for _ in node.leaves())
    else:
        problem = _difference(node, children, value)
        if problem:
            place = "" if node is root else f" at {node.name!r}"
            raise ValueError(f"{what}{place}: {problem}")
        for key, child in children.items():
            _collect(child, value[key], leaves, root, what)


def _difference(node: Node, children: dict[Any, Node], value: Any) -> str | None:
    keyed = isinstance(node.value, dict)
    if not isinstance(value, Mapping if keyed else list | tuple):
        return f"expected a {'dict' if keyed else 'list or tuple'}, found a {type(value).__name__}"
    keys = value if keyed else range(len(value))
    for key, child in children.items():
        if key not in keys:
            return f"{child.name!r} is missing"
    for key in keys if len(keys) != len(children) else ():
        if key not in children:
            return f"found the extra entry {key!r}"
    return None


def rebuild(root: Node, leaves: Iterable[Any]) -> Any:
    """A new tree of the same shape and container types, with other leaves."""
    supply = iter(leaves)  # which the recursion shares, since iter(supply) is supply
    if root.children is None:
        return next(supply)
    values = {key: rebuild(child, supply) for key, child in root.children.items()}
    if isinstance(root.value, tuple):
        return getattr(root.value, "_make", tuple)(values.values())
    container = copy.copy(root.value)
    for key, value in values.items():
        container[key] = value
    return container
