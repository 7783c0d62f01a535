"""What one compiled update is specialised for."""

from collections.abc import Mapping
from typing import NamedTuple

from numba import float32, float64

from .formats import Format
from .jit import Type
from .memory import Machine, Read, Write
from .operands import COUNT, GRAD, MEASURED, NUMBER, OUTPUTS, PARAM
from .scalars import CONJUGATE, MODULUS, STOCHASTIC, STRIDED
from .storage import make_read, make_write
from .table import Row


class Variant(NamedTuple):
    """The algorithm is no part of it, since algorithms differ only in their `Scalars`."""

    formats: tuple[Format | None, ...]  # for each operand
    features: int = 0

    @classmethod
    def of(cls, formats: Mapping[int, Format], features: int = 0) -> "Variant":
        """Without the features that these formats give nothing to do."""
        if not formats[GRAD].complex:
            features &= ~CONJUGATE
        if not formats[PARAM].complex:
            features &= ~MODULUS
        if NUMBER not in formats:
            features &= ~STOCHASTIC
        return cls(tuple(map(formats.get, range(COUNT))), features)

    @classmethod
    def of_row(cls, row: Row) -> "Variant":
        codes = enumerate(row.formats)
        return cls.of({k: Format.from_code(code) for k, code in codes if code}, row.features)

    def format(self, operand: int) -> Format:
        """That of an operand which is there."""
        return self.formats[operand] or Format("float32")

    def has(self, *operands: int) -> list[bool]:
        return [self.formats[operand] is not None for operand in operands]

    def does(self, *features: int) -> list[bool]:
        return [bool(self.features & feature) for feature in features]

    @property
    def real(self) -> Type:
        """The type that elements are computed in."""
        return float64 if self.format(PARAM).name == "float64" else float32

    @property
    def parts(self) -> int:
        return 1 + self.format(PARAM).complex

    @property
    def copies(self) -> bool:
        """Whether it has outputs to fill even when the step is skipped."""
        return any(stored and OUTPUTS >> k & 1 for k, stored in enumerate(self.formats))

    def for_measuring(self) -> "Variant":
        """Without what the read-only pass ignores, so that variants can share that pass."""
        formats = {k: f for k, f in enumerate(self.formats) if f and MEASURED >> k & 1}
        formats[PARAM] = Format(self.real.name, self.format(PARAM).complex)
        return Variant.of(formats, self.features & STRIDED)

    def reader(self, operand: int, machine: Machine, real: Type = None) -> Read:
        return make_read(operand, self.format(operand), real or self.real, machine)

    def writer(self, operand: int, machine: Machine, stochastic: bool = False) -> Write:
        return make_write(operand, self.format(operand), self.real, machine, stochastic)
