"""What compiled code reports. A negative status asks Python to load a `Lazy` function first."""

from .._compiler import cpython as py
from .._compiler.jit import jitable

FINE = 0
REJECTED = 1  # Python must convert an array, or say what is wrong with it
FAILED = 2  # a Python exception is set
OTHER_TREE = 3  # Python must match the gradients' tree to the parameters'
OTHER_PARAMS = 4  # Python must check the parameters
BAD_RATE = 5
FIRST_VERSION = 16  # from here on, a status is the table's version: the step is bound


@jitable
def reject_if_raised(kinds: int) -> int:
    """REJECTED, with the pending exception cleared, if it is one of `kinds`. Otherwise FAILED."""
    if py.raised_a(kinds) == 0:
        return FAILED
    py.clear_error()
    return REJECTED
