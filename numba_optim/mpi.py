"""Data-parallel training over MPI, with the optimizer's state divided among the ranks."""

import contextlib
import hashlib
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import numpy as np

try:
    from mpi4py import MPI
except ImportError as error:
    raise ImportError(
        "numba_optim.mpi needs mpi4py and an MPI library: pip install '.[mpi]' in numba_optim's "
        "folder, and `pip install mpich` if the machine has no MPI"
    ) from error

from . import _checkpoint, _targets
from ._archive import Path, write_archive
from ._arrays import Array, compute_dtype, host_view, native
from ._gradients import Gradient, as_found_inf, as_grad_scale
from ._groups import name_members
from ._guards import uninterrupted
from ._kernels import table
from ._optimizer import Optimizer
from ._options import LearningRate
from ._parameters import Parameters
from ._result import StepResult
from ._shards import Exchange, cut, flat
from ._state_dict import Contents, Stored, prepare_load, stored, summary, to_dict
from ._stepper import read_gradients, refuse_overlap
from ._targets.cpu import Cpu, Program

__all__ = ["Sharded"]


class Sharded:
    """An optimizer of which each rank holds 1/N of the state. It has `Optimizer`'s members.

    Every rank passes the same parameters and options, and its own gradients, which are averaged;
    a None on only some ranks counts as zero. The constructor, `step`, `state_dict`,
    `load_state_dict`, `save` and `load` are collective: an error or a skip happens on all ranks.
    State dicts and checkpoints are whole, so they load on any number of ranks, or without MPI.
    """

    def __init__(
        self, optimizer_class: type[Optimizer], params: Any, comm: Any = None, **options: Any
    ) -> None:
        self._comm = MPI.COMM_WORLD if comm is None else comm
        with self._together("make a Sharded") as agreed:
            self._set_up(optimizer_class, params, options)
            arrays = [np.asarray(view.owner) for view in self._whole.views]
            agreed["optimizer class"] = self._inner._name
            agreed["parameter names, shapes or dtypes"] = [
                (name, a.shape, a.dtype.name)
                for name, a in zip(self._whole.names, arrays, strict=True)
            ]
            agreed["initial parameter values"] = [_fingerprint(array) for array in arrays]
            agreed["options"] = self._options()

    def _set_up(
        self, optimizer_class: type[Optimizer], params: Any, options: dict[str, Any]
    ) -> None:
        if not (isinstance(optimizer_class, type) and hasattr(optimizer_class, "_algorithm")):
            raise TypeError(
                f"optimizer_class is {optimizer_class!r}; it must be a class such as AdamW"
            )
        self._whole = whole = Parameters(params)
        arrays = dict(zip(whole.labels, whole.views, strict=True))
        if (
            whole.views[0].on_device
            or _targets.choose(options.get("target", "auto"), arrays)[0] != "cpu"
        ):
            raise ValueError(
                "Sharded does not support a GPU target or device arrays; use target='cpu'"
            )
        if options.get("groups") is not None:
            options["groups"] = name_members(options["groups"], whole)
        dtypes = [native(view.dtype) for view in whole.views]
        edges = cut([view.size for view in whole.views], dtypes, self._comm.size)
        self._spans = [slice(*edge[self._comm.rank : self._comm.rank + 2]) for edge in edges]
        self._exchange = Exchange(self._comm, edges)
        # A share is a view of its parameter where it can be, else a copy that each step refreshes.
        self._shares = [
            np.asarray(flat(np.asarray(view.owner))[span], dtype)
            for view, span, dtype in zip(whole.views, self._spans, dtypes, strict=True)
        ]
        self._sums = [np.empty(share.size, compute_dtype(share.dtype)) for share in self._shares]
        windows = [
            (view.shape, span.start) for view, span in zip(whole.views, self._spans, strict=True)
        ]
        self._inner = optimizer_class.__new__(optimizer_class)
        self._inner._set_up(dict(zip(whole.names, self._shares, strict=True)), options, windows)

    @contextlib.contextmanager
    def _together(self, action: str) -> Iterator[dict[str, Any]]:
        """Run a block with no communication in it. If it fails on any rank, raise on all.

        The block fills the dict with what must be the same on every rank.
        """
        agreed: dict[str, Any] = {}
        failure = None
        try:
            yield agreed
        except BaseException as error:
            failure = error
        facts = {"calls": action, **{k: _digest(v) for k, v in agreed.items()}}
        reports = self._comm.allgather((_portable(failure), facts))
        if failure:
            raise failure
        for rank, (problem, _) in enumerate(reports):
            if problem:
                raise problem[0](f"on rank {rank}: {problem[1]}")
        for rank, (_, theirs) in enumerate(reports):
            for what, value in reports[0][1].items():
                if theirs[what] != value:
                    raise ValueError(
                        f"ranks 0 and {rank} differ in their {what}; make them the same"
                    )

    def _options(self) -> Any:
        described = summary(self._inner._contents(with_params=False))
        for group in described["param_groups"]:
            group["bounds"] = group["bounds"] and [
                b if b is None else _fingerprint(np.asarray(b)) for b in group["bounds"]
            ]
        return described["param_groups"]

    def step(self, grads: Any, *, grad_scale: Any = None, found_inf: Any = None) -> StepResult:
        """Average the ranks' gradients, update this rank's share, and gather the parameters."""
        return self._step(grads, grad_scale, found_inf, check=False)

    def _step_if_finite(self, grads: Any, grad_scale: float) -> StepResult:
        return self._step(grads, grad_scale, None, check=True)

    def _step(self, grads: Any, grad_scale: Any, found_inf: Any, check: bool) -> StepResult:
        stepper, comm = self._inner._stepper, self._comm
        with self._inner._lock:
            with self._together("step") as agreed:
                groups = stepper.groups
                groups.apply_edits()
                hypers = groups.hypers_after(stepper.steps)
                measure = groups.plan.measure or (table.FINITENESS if check else table.NOTHING)
                scale: Any = 1.0 if grad_scale is None else as_grad_scale(grad_scale, None)
                found = found_inf is not None and as_found_inf(found_inf, None)
                given = self._checked_gradients(grads)
                agreed["options"] = (hypers, measure, groups.plan.features)
                agreed["grad_scale"] = scale
                agreed["step counts"] = stepper.state.counts.owner.tobytes()

            flags = np.array(
                [found, *(index in given for index in range(len(self._sums)))], np.uint8
            )
            comm.Allreduce(MPI.IN_PLACE, flags, MPI.MAX)
            sums = {index: self._sums[index] for index in np.flatnonzero(flags[1:]).tolist()}
            with uninterrupted(), np.errstate(over="ignore", invalid="ignore"):
                self._exchange.reduce_scatter(given, sums)
                with self._together("step"):  # compiling could fail on one rank alone
                    wholes = self._refresh_shares(sums)
                    gradients = [
                        Gradient(host_view(s)) if k in sums else None
                        for k, s in enumerate(self._sums)
                    ]
                    on_overflow = stepper.overflow_handler(check or found_inf is not None)
                    step = stepper.describe(
                        gradients, hypers, measure, scale * comm.size, bool(flags[0]), on_overflow
                    )
                    assert isinstance(stepper.target, Cpu)
                    program = Program(step, stepper.target)
                if measure:
                    program.share_sums(lambda squares: np.sum(comm.allgather(squares), axis=0))
                result = program.run()
                if not result.skipped:
                    self._exchange.all_gather(
                        {index: self._shares[index] for index in sums}, wholes
                    )
            return result

    def _checked_gradients(self, grads: Any) -> dict[int, Any]:
        whole = self._whole
        gradients = read_gradients(grads, whole, None)
        for gradient, label in zip(gradients, whole.labels, strict=True):
            if gradient and gradient.rows is not None:
                raise TypeError(
                    f"the gradient of {label} is SparseRows, which Sharded does not support; "
                    "pass a dense one"
                )
        refuse_overlap(gradients, whole.check(), whole, self._inner._stepper.state_territory)
        return {index: flat(g.values.owner) for index, g in enumerate(gradients) if g}

    def _refresh_shares(self, indices: Any) -> dict[int, Any]:
        """Bring the user's edits into the shares that are copies, and return the flat wholes."""
        wholes = {index: flat(np.asarray(self._whole.views[index].owner)) for index in indices}
        for index, whole in wholes.items():
            if not np.may_share_memory(self._shares[index], self._whole.views[index].owner):
                self._shares[index][...] = whole[self._spans[index]]
        return wholes

    def _contents(self, with_params: bool) -> Contents:
        """As the plain optimizer's, but reading an array gathers it and writing keeps a share."""
        contents, whole = self._inner._contents(with_params=False), self._whole

        def widen(index: int, share: Stored) -> Stored:
            shape = whole.views[index].shape

            def gather() -> Array:
                array = np.empty(shape, share.dtype)
                self._exchange.all_gather({index: share.read()}, {index: flat(array)})
                return array

            return Stored(
                shape,
                share.dtype,
                gather,
                lambda values: share.write(flat(values)[self._spans[index]]),
            )

        state = {
            name: {entry: widen(index, share) for entry, share in entries.items()}
            for index, (name, entries) in enumerate(contents.state.items())
        }
        views = zip(whole.names, whole.check(), strict=True) if with_params else ()
        params = {name: stored(view, contents.stepper.target) for name, view in views}
        return contents._replace(params=params, state=state)

    def state_dict(self) -> dict[str, Any]:
        """The whole state, on every rank."""
        with self._inner._lock:
            with self._together("state_dict") as agreed:
                contents, agreed["options"] = self._contents(with_params=False), self._options()
            return to_dict(contents)

    def load_state_dict(self, d: Mapping[str, Any], *, options: bool = True) -> None:
        """Take this rank's share of a whole state dict, which every rank passes."""
        self._load("load_state_dict", lambda: (self._contents(with_params=False), d, None), options)

    def save(self, path: Path) -> None:
        """Write one whole checkpoint. Rank 0 writes it, gathering one array at a time."""
        with self._inner._lock:
            with self._together("save") as agreed:
                contents, agreed["options"] = self._contents(with_params=True), self._options()
            members, failure = _checkpoint.members(contents), None
            with uninterrupted():
                try:
                    if self._comm.rank == 0:
                        write_archive(path, members)
                except Exception as error:
                    failure = error
                for _ in members:  # the other ranks' part, and the rest of it if the write failed
                    pass
                with self._together("save"):
                    if failure:
                        raise failure

    def load(self, path: Path, *, options: bool = True) -> None:
        """Restore a whole checkpoint, which every rank reads."""

        def read() -> tuple[Contents, Any, Any]:
            contents = self._contents(with_params=True)
            return contents, *_checkpoint.read(contents, path)

        self._load("load", read, options)

    def _load(
        self, action: str, read: Callable[[], tuple[Contents, Any, Any]], options: bool
    ) -> None:
        with self._inner._lock:
            with self._together(action) as agreed:
                contents, saved, params = read()
                load = prepare_load(contents, saved, options, params)
                agreed["saved step counts"] = int(saved["steps"])
                agreed["saved parameters"] = [
                    _fingerprint(array) for array in (params or {}).values()
                ]
            load()

    def reset(self) -> None:
        """Set the moments and the step counts back to zero. Call it on every rank."""
        self._inner.reset()

    @property
    def params(self) -> Any:
        """The tree that was given."""
        return self._whole.tree

    @property
    def target(self) -> str:
        """Always `"cpu"`."""
        return self._inner.target

    @property
    def steps(self) -> int:
        """The number of steps completed."""
        return self._inner.steps

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """As `Optimizer.param_groups`. Make the same edit on every rank."""
        return self._inner.param_groups

    @property
    def lr(self) -> float:
        """As `Optimizer.lr`. Set it on every rank."""
        return self._inner.lr

    @lr.setter
    def lr(self, value: LearningRate) -> None:
        self._inner.lr = value

    @property
    def state(self) -> Mapping[str, Mapping[str, Any]]:
        """This rank's share: for each parameter, a stretch of its elements in C order."""
        return self._inner.state

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a Sharded cannot be pickled or copied, since it spans processes; "
            "use state_dict() or save()"
        )

    def __repr__(self) -> str:
        return f"Sharded({self._inner!r}, rank {self._comm.rank} of {self._comm.size})"


def _digest(value: Any) -> bytes:
    return hashlib.blake2b(repr(value).encode(errors="replace"), digest_size=16).digest()


def _fingerprint(array: Array) -> int:
    """A checksum of the values, whatever their layout, without a copy of all of them."""
    elements, crc = flat(array), 0
    for start in range(0, array.size, 2**20):
        piece = np.ascontiguousarray(elements[start : start + 2**20], native(array.dtype))
        crc = zlib.crc32(piece.view(np.uint8).data, crc)
    return crc


def _portable(error: BaseException | None) -> tuple[type[BaseException], str] | None:
    """The nearest class of `error` that every rank can import and make from a message."""
    if error is None:
        return None
    for kind in type(error).__mro__:
        if kind.__module__ in ("builtins", "numba_optim._errors"):
            with contextlib.suppress(TypeError):
                kind("")
                return kind, str(error)
    return RuntimeError, str(error)
