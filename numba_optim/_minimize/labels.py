"""pandas objects, whose elements are matched by label and not by position."""

import sys
from collections.abc import Mapping
from typing import Any

Labels = list[Any] | None  # an index for each axis


def labels_of(value: object) -> Labels:
    pandas = sys.modules.get("pandas")  # if the user has not imported it, nothing is labelled
    if pandas and isinstance(value, pandas.Series | pandas.DataFrame):
        return list(value.axes)
    return None


def in_order(value: Any, labels: Labels, name: str) -> Any:
    """`value` with its elements in the order of `labels`, if both have labels."""
    own = labels_of(value)
    if labels is None or own is None:
        return value
    # Axes are paired from the last, as in broadcasting.
    for axis in range(-min(len(own), len(labels)), 0):
        given, wanted = own[axis], labels[axis]
        if given.equals(wanted):
            continue
        if given.is_unique and len(given) == len(wanted) and set(given) == set(wanted):
            value = value.take(given.get_indexer(wanted), axis=len(own) + axis)
        elif list(given) != list(range(len(given))):  # which is what an unlabelled Series has
            raise ValueError(
                f"{name} has the labels {list(given)[:8]}, and x0 has {list(wanted)[:8]}; "
                "give both the same labels, or pass a plain array"
            )
    return value


def option_in_order(value: Any, labels: list[Labels], name: str) -> Any:
    """The same for an option, which may hold pandas objects for any of the parameters."""
    if isinstance(value, Mapping):
        return {
            k: v if k == "params" else option_in_order(v, labels, name) for k, v in value.items()
        }
    if type(value) in (tuple, list):
        return type(value)(option_in_order(each, labels, name) for each in value)
    if labels_of(value) is None:
        return value
    orders, errors = [], []
    for each in filter(None, labels):
        try:
            orders.append(in_order(value, each, name))
        except ValueError as error:
            errors.append(error)
    if not orders:
        raise errors[0]
    if not all(order.equals(orders[0]) for order in orders):
        raise ValueError(
            f"{name} has labels that x0 has in more than one order; pass a plain array"
        )
    return orders[0]
