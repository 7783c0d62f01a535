"""The parts of `Sharded`."""

try:
    from mpi4py import MPI as MPI
except ImportError as error:
    raise ImportError(
        "numba_optim.mpi needs mpi4py and an MPI library: pip install '.[mpi]' in numba_optim's "
        "folder, and `pip install mpich` if the machine has no MPI"
    ) from error
