"""Data-parallel training over MPI, with the optimizer's state divided among the ranks."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

import numpy as np

try:
    from mpi4py import MPI
except ImportError as error:
    raise ImportError(
        "numba_optim.mpi needs mpi4py and an MPI library: pip install '.[mpi]' in numba_optim's "
        "folder, and `pip install mpich` if the machine has no MPI"
    ) from error

from . import _targets
from ._base.arrays import Array
from ._base.overlap import Territory
from ._base.trees import match
from ._engine.binder import DETECT
from ._engine.engine import Engine
from ._engine.tree_binder import MISMATCH, check_gradients
from ._guards import uninterrupted
from ._io import checkpoint
from ._io.archive import File, one_file, write_archive
from ._io.averages import averaged
from ._io.contents import Contents, Stored, contents_of, stored
from ._io.state_dict import Source, prepare_load, summary, to_dict
from ._kernels.formats import compute_dtype, native
from ._members import Members
from ._model.gradients import as_found_inf, as_grad_scale
from ._model.membership import name_members
from ._model.options import changes_rows
from ._model.parameters import Parameters
from ._mpi.exchange import Exchange, cut, flat
from ._mpi.shares import Concerted, Shares
from ._mpi.team import fingerprint, team_of
from ._optimizer import Optimizer, algorithm_of
from ._result import LoadResult, StepResult

__all__ = ["Sharded"]


class _Offer(NamedTuple):
    """What a rank brings to a step."""

    found_inf: bool
    wide: dict[int, bool]  # for each gradient that it has: whether to sum it in float64


class Sharded(Members):
    """An optimizer of which each rank holds 1/N of the state. It has `Optimizer`'s members.

    Every rank passes the same parameters and options, and its own gradients, which are averaged;
    a None on only some ranks counts as zero. The constructor, `step`, `state_dict`,
    `load_state_dict`, `save` and `load` are collective: an error or a skip happens on all ranks.
    State dicts and checkpoints are whole, so they load on any number of ranks, or without MPI.
    """

    def __init__(
        self, optimizer_class: type[Optimizer], params: Any, comm: Any = None, **options: Any
    ) -> None:
        self._team = team = team_of(MPI.COMM_WORLD if comm is None else comm)
        with uninterrupted(), team.meeting("make a Sharded"):
            self._set_up(optimizer_class, params, options)
            whole = self._shares.whole
            layouts = [(view.shape, view.dtype.name) for view in whole.views]
            facts = {
                "optimizer class": self._engine.algorithm.name,
                "parameter names, shapes or dtypes": (whole.names, layouts),
                "initial parameter values": fingerprint([view.owner for view in whole.views]),
            }
            groups = self._engine.groups
            team.agree({**facts, "options": fingerprint([groups.options, groups.settings])})

    def _set_up(self, optimizer_class: object, params: Any, options: dict[str, Any]) -> None:
        algorithm, comm = algorithm_of(optimizer_class), self._team.comm
        if algorithm is None:
            raise TypeError(
                f"optimizer_class is {optimizer_class!r}; it must be a class such as AdamW"
            )
        whole, requested = Parameters(params), options.pop("target", "auto")
        arrays = dict(zip(whole.labels, whole.views, strict=True))
        if whole.views[0].on_device or _targets.choose(requested, arrays)[0] != "cpu":
            raise ValueError(
                "Sharded does not support a GPU target or device arrays; use target='cpu'"
            )
        if options.get("groups") is not None:
            options["groups"] = name_members(options["groups"], whole)
        edges = cut(
            [v.size for v in whole.views], [native(v.dtype) for v in whole.views], comm.size
        )
        self._exchange = Exchange(comm, edges)
        self._shares = Shares(whole, [slice(*edge[comm.rank : comm.rank + 2]) for edge in edges])
        self._sums: dict[int, Array] = {}
        self._engine = Engine(algorithm, self._shares, options, Concerted(self._team))
        self._territories = (
            whole.territory,
            Territory({"the optimizer's state": self._engine.state.arena}),
        )
        self._summed: tuple[object, object] = None, None

    def _operand_options(self) -> object:
        """The options that `Concerted` does not see. Arrays are summed anew only after an edit."""
        self._engine.refresh()
        groups = self._engine.groups
        if self._summed[0] is not groups.options:
            merged = ({**group, **groups.settings} for group in groups.options)
            chosen = [
                [g[name] for name in g if name != "params" and changes_rows(name, g[name])]
                for g in merged
            ]
            self._summed = groups.options, fingerprint(chosen)
        return self._summed[1]

    @property
    def params(self) -> Any:
        """The tree that was given."""
        return self._shares.whole.tree

    def step(self, grads: Any, *, grad_scale: Any = None, found_inf: Any = None) -> StepResult:
        """Average the ranks' gradients, update this rank's share, and gather the parameters."""
        engine, team, shares = self._engine, self._team, self._shares
        with self._engine.exclusive():
            with team.meeting("step"):
                scale: Any = 1.0 if grad_scale is None else as_grad_scale(grad_scale, None)
                found = (
                    found_inf
                    if found_inf is None or found_inf is DETECT
                    else as_found_inf(found_inf, None)
                )
                given = self._checked_gradients(grads)
                facts = {
                    "options": self._operand_options(),
                    "step counts": engine.state.counts.owner.tobytes(),
                }
                offers = team.agree(facts, _Offer(found is True, self._widths(given, scale)))
            slots = sorted({slot for offer in offers for slot in offer.wide})
            sums = {s: self._sum(s, any(offer.wide.get(s) for offer in offers)) for s in slots}
            with np.errstate(over="ignore", invalid="ignore"):
                self._exchange.reduce_scatter(given, sums)
            with team.meeting("step"):
                for slot in sums:
                    shares.refresh(slot)
                tree = {name: sums.get(slot) for slot, name in enumerate(shares.names)}
                found = True if any(offer.found_inf for offer in offers) else found
                result = engine.step(tree, scale * team.comm.size, found)
            if not result.skipped:
                wholes = {slot: shares.flat_whole(slot) for slot in sums}
                self._exchange.all_gather({slot: shares.arrays[slot] for slot in sums}, wholes)
                shares.whole.note_change([slot in sums for slot in range(len(shares.names))])
            return result

    def _widths(self, given: dict[int, Any], scale: float) -> dict[int, bool]:
        """A float64 gradient may fit a narrower type only once it is unscaled or clipped."""
        limits = (
            g.max_grad_norm + g.max_group_norm + g.max_grad_value for g in self._engine.plan.groups
        )
        shrinks = scale != 1 or any(limits)
        return {slot: shrinks and flat[:0].dtype.char in "dD" for slot, flat in given.items()}

    def _sum(self, slot: int, wide: bool) -> Array:
        """Room for this rank's share of a summed gradient."""
        share = self._shares.arrays[slot]
        dtype = np.promote_types(compute_dtype(share.dtype), np.float64 if wide else np.float32)
        if slot not in self._sums or self._sums[slot].dtype != dtype:
            self._sums[slot] = np.empty(share.size, dtype)
        return self._sums[slot]

    def _checked_gradients(self, grads: Any) -> dict[int, Any]:
        whole = self._shares.whole
        leaves = match(whole.root, grads, MISMATCH)
        slots = [slot for slot, leaf in enumerate(leaves) if leaf is not None]
        whole.check()
        gradients = check_gradients(leaves, slots, whole, self._territories, self._engine.target)
        for slot, gradient in zip(slots, gradients, strict=True):
            if gradient.part is not None:
                raise TypeError(
                    f"the gradient of {whole.labels[slot]} is a {type(leaves[slot]).__name__}, "
                    "which Sharded does not support; pass a dense one"
                )
        return {slot: flat(g.values.owner) for slot, g in zip(slots, gradients, strict=True)}

    def _contents(self, with_params: bool = False) -> Contents:
        """As the plain optimizer's, but reading an array gathers it and writing keeps a share."""
        contents, whole = contents_of(self._engine), self._shares.whole

        def widen(slot: int, share: Stored) -> Stored:
            shape, span = whole.views[slot].shape, self._shares.spans[slot]

            def gather() -> Array:
                array = np.empty(shape, share.dtype)
                self._exchange.all_gather({slot: share.read()}, {slot: flat(array)})
                return array

            return Stored(
                shape, share.dtype, gather, lambda values: share.write(flat(values)[span])
            )

        state = {
            name: {entry: widen(slot, share) for entry, share in entries.items()}
            for slot, (name, entries) in enumerate(contents.state.items())
        }
        views = zip(whole.names, whole.check(), strict=True) if with_params else ()
        params = {name: stored(view, self._engine.target) for name, view in views}
        return contents._replace(params=params, state=state)

    def _agreed_contents(self, action: str, with_params: bool) -> Contents:
        with self._team.meeting(action):
            contents = self._contents(with_params)
            options = fingerprint(summary(contents))
            self._team.agree({"options or step counts": options})
        return contents

    def averaged(self) -> Any:
        """The whole averages, on every rank. It is collective."""
        with self._engine.exclusive():
            return averaged(self._agreed_contents("averaged", with_params=True), self._shares.whole)

    def state_dict(self) -> dict[str, Any]:
        """The whole state, on every rank."""
        with self._engine.exclusive():
            return to_dict(self._agreed_contents("state_dict", with_params=False))

    def load_state_dict(
        self, d: Mapping[str, Any], *, options: bool = True, strict: bool = True
    ) -> LoadResult:
        """Take this rank's share of a whole state dict, which every rank passes."""
        return self._load("load_state_dict", lambda contents: Source(d), options, strict)

    def save(
        self,
        path: File | None = None,
        *,
        extra: Mapping[str, Any] | None = None,
        file: File | None = None,
    ) -> None:
        """Write one whole checkpoint, with rank 0's `extra`. It gathers one array at a time."""
        with self._engine.exclusive():
            contents = self._agreed_contents("save", with_params=True)
            with self._team.meeting("save"):
                members = checkpoint.members(contents, extra)
            with self._team.meeting("save"):
                try:
                    if self._team.comm.rank == 0:
                        write_archive(one_file(path, file), members)
                finally:
                    for _ in members:  # the other ranks' part, and the rest if the write failed
                        pass

    def load(
        self,
        path: File | None = None,
        *,
        options: bool = True,
        strict: bool = True,
        file: File | None = None,
    ) -> LoadResult:
        """Restore a whole checkpoint, which every rank reads."""
        return self._load(
            "load",
            lambda contents: checkpoint.read(contents, one_file(path, file), strict),
            options,
            strict,
        )

    def _load(
        self, action: str, read: Callable[[Contents], Source], options: bool, strict: bool
    ) -> LoadResult:
        with self._engine.exclusive():
            with self._team.meeting(action):
                contents = self._contents(with_params=action == "load")
                source = read(contents)
                load = prepare_load(contents, source, options, strict)
                facts = [source.saved, source.params, bool(options), bool(strict)]
                self._team.agree({"saved states": fingerprint(facts)})
            self._shares.whole.note_change([name in source.params for name in contents.state])
            return load()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a Sharded cannot be pickled or copied, since it spans processes; "
            "use state_dict() or save()"
        )

    def __repr__(self) -> str:
        comm = self._team.comm
        return f"Sharded({super().__repr__()}, rank {comm.rank} of {comm.size})"
