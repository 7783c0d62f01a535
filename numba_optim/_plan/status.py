"""What compiled code reports. A negative status is the token of a `Lazy` that it needs."""

FINE = 0
REJECTED = 1  # Python must convert an array, or say what is wrong with it
FAILED = 2  # a Python exception is set
OTHER_TREE = 3  # Python must match the gradients' tree to the parameters'
OTHER_PARAMS = 4  # Python must check the parameters
BAD_RATE = 5
FIRST_TICKET = 16  # from here on, a status is the ticket of a step that is bound
