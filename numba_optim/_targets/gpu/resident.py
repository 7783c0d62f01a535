"""A plan's copy on the device, and the launches that serve it."""

import ctypes

import numpy as np

from ..._base.arrays import host_view
from ..._kernels.table import FORMAT_WORDS, NORM, NOTHING, Row, Table
from ..._kernels.variant import Variant
from ..._plan.plan import Plan
from .device import Device, Launch
from .kernels import Member, decide_source, measure_source, update_source

ROW_WORDS, MEMBER_WORDS = (ctypes.sizeof(kind) // 8 for kind in (Row, Member))
_HEAD = "size", "chunk", "on_host", "compact"
SIZE, CHUNK, ON_HOST, COMPACT = (getattr(Row, field).offset // 8 for field in _HEAD)


class Resident:
    """The device holds a list of the launches' members, and after it the table.

    `image` is what it should hold of the part that the host writes, and `sent` what it does.
    """

    def __init__(self, device: Device, plan: Plan) -> None:
        self._device, self._plan = device, plan
        rows, self._start = plan.table.row_count, MEMBER_WORDS * plan.table.row_count
        self._host = np.frombuffer(memoryview(plan.memory), np.int64, plan.host_bytes // 8)
        first_row = (plan.table.rows.here - plan.address) // 8
        # Only these first words of the rows bear on the launches.
        self._heads = self._host[first_row:][: rows * ROW_WORDS].reshape(rows, -1)[:, : COMPACT + 1]
        self.image = np.zeros(self._start + self._host.size, np.int64)
        self.sent = np.full_like(self.image, -(2**63))
        self.images = host_view(self.image).address, host_view(self.sent).address
        self.table = Table.from_buffer(self.image.data, 8 * self._start)
        self.memory = device.allocate(8 * self._start + len(plan.memory))
        self.address = self.memory.address + 8 * self._start
        self.verdict_address = self.address + plan.verdict.here - plan.address
        self.launches: list[Launch] = []
        self.staged: list[int] = []  # the slots of the rows that have something on the host
        self._launches_are_for: object = None

    def refresh(self) -> None:
        """Take in the table as it has been bound."""
        self.image[self._start + 1 :] = self._host[1:]  # without the ticket, which always differs
        key = self._heads.tobytes(), self.table.measure
        if key != self._launches_are_for:
            self._launches_are_for = None
            self._plan_launches()
            self._launches_are_for = key

    def changed(self) -> slice:
        """The words of `image` that must be sent."""
        differences = (self.image != self.sent).tobytes()
        return slice(max(differences.find(1), 0), differences.rfind(1) + 1)

    def _plan_launches(self) -> None:
        device, heads, measure = self._device, self._heads, self.table.measure
        slots = np.flatnonzero(heads[:, SIZE])
        self.staged = slots[(heads[slots, ON_HOST] | heads[slots, COMPACT]) != 0].tolist()
        members = self.image[: self._start].reshape(-1, MEMBER_WORDS)
        measures, updates, first = [], [], 0
        while slots.size:
            keys = heads[slots, : FORMAT_WORDS + 1]
            alike = (keys == keys[0]).all(axis=1)
            batch, slots = slots[alike], slots[~alike]
            chunks = -(-heads[batch, SIZE] // heads[batch, CHUNK])
            members[first : first + batch.size] = np.stack([batch, chunks.cumsum() - chunks], 1)
            arguments = self.address, self.memory.address + 8 * MEMBER_WORDS * first, batch.size
            variant, blocks = Variant.of_row(self.table.rows[int(batch[0])]), int(chunks.sum())
            if measure != NOTHING:
                kernel = device.kernel(measure_source, variant.for_measuring(), measure >= NORM)
                measures.append(Launch(device, kernel, blocks, *arguments))
            kernel = device.kernel(update_source, variant)
            updates.append(Launch(device, kernel, blocks, *arguments))
            first += batch.size
        decide = device.kernel(decide_source, self._plan.rule, measure != NOTHING)
        self.launches = [*measures, Launch(device, decide, 1, self.address), *updates]
