"""The members that read or replace an optimizer's whole state."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ._io import checkpoint
from ._io.archive import Arrays, File, one_file, write_archive
from ._io.averages import averaged
from ._io.contents import Contents, Source, contents_of
from ._io.state_dict import prepare_load, to_dict
from ._members import Members
from ._result import LoadResult


class Saving(Members):
    """`Sharded` overrides the first five methods, to do all this together with the other ranks."""

    def _contents(self, with_params: bool) -> Contents:
        return contents_of(self._engine, with_params)

    def _meeting(self, action: str) -> AbstractContextManager[None]:
        return nullcontext()

    def _agree(self, what: str, value: object) -> None:
        pass

    def _write(self, members: Arrays, path: File | None, file: File | None) -> None:
        write_archive(one_file(path, file), members)

    def _read(self, action: str, with_params: bool) -> Contents:
        return self._contents(with_params)

    def _load(
        self, read: Callable[[Contents], Source], with_params: bool, options: bool, strict: bool
    ) -> LoadResult:
        with self._engine.exclusive():
            with self._meeting("load" if with_params else "load_state_dict"):
                source = read(contents := self._contents(with_params))
                load = prepare_load(contents, source, options, strict)
                self._agree("saved states", [source.saved, source.params, not options, not strict])
            self._engine.parameters.whole.note_change([n in source.params for n in contents.state])
            return load()

    def averaged(self) -> Any:
        """A new tree like `params`, of the averages. A parameter that has none is copied."""
        with self._engine.exclusive():
            return averaged(self._read("averaged", with_params=True))

    def state_dict(self) -> dict[str, Any]:
        """A deep copy of the state and the options, on the host."""
        with self._engine.exclusive():
            return to_dict(self._read("state_dict", with_params=False))

    def load_state_dict(
        self, d: Mapping[str, Any], *, options: bool = True, strict: bool = True
    ) -> LoadResult:
        """Copy a `state_dict()` in. `options` and `strict` are as for `load`."""
        return self._load(lambda contents: Source(d), False, options, strict)

    def save(
        self,
        path: File | None = None,
        *,
        extra: Mapping[str, Any] | None = None,
        file: File | None = None,
    ) -> None:
        """Write the parameters, the state and `extra` as one `.npz`.

        The file, which may be named `path` or `file`, is a path, replaced atomically, or a binary
        file object. `extra` is a dict of JSON values and arrays.
        """
        with self._engine.exclusive():
            contents = self._read("save", with_params=True)
            with self._meeting("save"):
                members = checkpoint.members(contents, extra)
            self._write(members, path, file)

    def load(
        self,
        path: File | None = None,
        *,
        options: bool = True,
        strict: bool = True,
        file: File | None = None,
    ) -> LoadResult:
        """Restore the parameters and the state in place, from a file that `save` wrote.

        With `options=False`, keep this optimizer's options and groups. `strict=False` does so too,
        loads what matches by name and shape, and lists the rest in the result.
        """

        def read(contents: Contents) -> Source:
            return checkpoint.read(contents, one_file(path, file), strict)

        return self._load(read, True, options, strict)
