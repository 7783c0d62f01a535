"""The GPU target, for either vendor."""

import contextlib
import ctypes
from collections.abc import Mapping

from ..._base.arrays import Array, View
from ..._guards import uninterrupted
from ..._kernels.table import NORM, NOTHING, Table, Verdict
from ..._plan.plan import Plan
from ..._result import SKIPPED, TAKEN, Deferred, StepResult
from ..protocol import Alarm, Request, Target
from .device import Call, copier, device_of
from .memory import DeviceArray, Memory
from .queue import Flight, Queue, Report, export
from .resident import Resident
from .staging import Staging
from .vendor import Vendor

VERDICT_BYTES, VERDICT_ROOM = ctypes.sizeof(Verdict), 64
CAPTURED_ELSEWHERE = 906  # the error for the default stream, while another is being captured


def device_for(vendor: Vendor, arrays: Mapping[str, View]) -> int:
    """The one device that holds the labelled arrays, or the current one if they are empty."""
    places = {vendor.device_holding(v.address): label for label, v in arrays.items() if v.size}
    if None in places:
        raise vendor.stranger(f"{places[None]} is not in the memory of a {vendor.name!r} device")
    if len(places) > 1:
        found = " and ".join(f"{label} is on device {number}" for number, label in places.items())
        raise ValueError(f"{found}; move them to one device, or give each its own optimizer")
    return int(next(iter(places)) if places else vendor.api.get_current_device().id)  # type: ignore[arg-type]


class Gpu(Target):
    def __init__(self, vendor: Vendor, number: int) -> None:
        vendor.refuse_fork()
        self.name, self._vendor, self._device = vendor.name, vendor, device_of(vendor, number)
        self.device_query, self.device_number = vendor.address("pointer_attribute"), number
        self._queue = Queue(self._device)
        self._memory = Memory(self._device, self._queue)
        self.download = self._memory.read
        self._block: View | None = None  # for staging
        self._joins = self._device.event()  # for work on other streams that a step must follow
        self._streams: set[int] = set()  # that steps have run on
        self._capturing = ctypes.c_int()
        self._steps: int | None = None  # counts[0], while the host can tell without asking

    def zeros(self, size: int) -> View:
        return self._memory.zeros(size)

    def read(self, view: View) -> Array:
        return self._memory.read(view)

    def write(self, view: View, values: Array) -> None:
        self._steps = None
        self._memory.write(view, values)

    def expose(self, view: View) -> object:
        return DeviceArray(view, self._memory)

    def steps_completed(self, counts: View) -> int:
        if self._steps is None:
            self._steps = int(self.read(counts.part(0, (), (), counts.dtype)))
        return self._steps

    def refuse_strangers(self, arrays: Mapping[str, View]) -> None:
        self._vendor.refuse_fork()
        for label, view in arrays.items():
            if view.on_device and view.size:
                number = self._vendor.device_holding(view.address)
                if number != self.device_number:
                    place = f"on device {number}"
                    place = "freed, or on another kind of device," if number is None else place
                    raise self._vendor.stranger(
                        f"{label} is {place} and the step runs on {self.name!r} device "
                        f"{self.device_number}; move it there"
                    )

    def attach(self, plan: Plan) -> int:
        self._resident = Resident(self._device, plan)
        return 0

    def _refuse_capture(self, stream: int) -> None:
        """It comes first, since a capture forbids most other calls."""
        self._vendor.refuse_fork()
        self._capturing.value = 0
        failed = self._vendor.attempt("is_capturing", stream, ctypes.addressof(self._capturing))
        if self._capturing.value or failed == CAPTURED_ELSEWHERE:
            raise RuntimeError(
                "a step cannot be captured in a graph, since replays would read a table that later "
                "steps overwrite; call step() after the capture, or after each replay"
            )

    def run(self, plan: Plan, ticket: int, request: Request, alarm: Alarm) -> StepResult | None:
        stream, *others = request.streams or (0,)
        queue, resident, address = self._queue, self._resident, self._vendor.address
        table = resident.table
        self._refuse_capture(stream)
        with queue.lock:
            # First all that can fail: compiling and allocating.
            queue.land_finished()
            resident.refresh()
            undecided = _name_device_numbers(table, request) or table.measure != NOTHING
            staging = Staging(plan.table.rows, resident.staged) if resident.staged else None
            block = self._stage(staging, table) if staging else 0
            changed = resident.changed()
            words, staged = changed.stop - changed.start, staging.size if staging else 0

            before: list[Call] = []
            after: list[Call] = [(address("record"), queue.latest.handle, stream)]
            flight = None
            if words or staged or undecided or request.unordered:
                flight = queue.board(VERDICT_ROOM + staged + 8 * words)
                flight.exports += [export(each, stream, self._vendor) for each in request.unordered]
                before, copies = self._copies(flight, staging, block, changed, stream)
                if undecided:
                    flight.pinned[:VERDICT_BYTES] = 0
                    flight.report = Report(queue, flight, table.measure >= NORM, alarm)
                    verdict = flight.address, resident.verdict_address, VERDICT_BYTES
                    copies.append((address("to_host"), *verdict, stream))
                after = [*copies, (address("record"), flight.event.handle, stream), *after]
            self._streams.add(stream)
            if others or len(self._streams) > 1:
                before[:0] = self._joining(stream, others)
                after += [(address("order_after"), each, queue.latest.handle, 0) for each in others]
            calls = [*before, *[launch.on(stream) for launch in resident.launches], *after]
            script, report = self._device.script(plan.address, calls), flight and flight.report

            known, self._steps, queue.idle = self._steps, None, False
            with uninterrupted() if staging and staging.returning else contextlib.nullcontext():
                if not self._device.play(script, ticket):
                    return None
                if flight and staging and staging.returning:
                    queue.wait()
                    staging.unpack(flight.pinned[VERDICT_ROOM:])
            if known is not None and not undecided and plan.table.ticket == ticket:
                self._steps = known + (not table.found_inf)
        return Deferred(report) if report else SKIPPED if table.found_inf else TAKEN

    def _stage(self, staging: Staging, table: Table) -> int:
        if self._block is None or self._block.size < staging.size:
            # With room to grow, since sparse steps vary and freeing the old one waits.
            self._block = self._device.allocate(staging.size + staging.size // 8)
        staging.redirect(table.rows, self._block.address)
        return self._block.address

    def _copies(
        self, flight: Flight, staging: Staging | None, block: int, changed: slice, stream: int
    ) -> tuple[list[Call], list[Call]]:
        """The calls that come before the launches, and those that come after."""
        to_device, to_host = self._vendor.address("to_device"), self._vendor.address("to_host")
        before: list[Call] = []
        after: list[Call] = []
        pinned = flight.address + VERDICT_ROOM
        if staging and staging.size:
            staging.pack(flight.pinned[VERDICT_ROOM:])
            before.append((to_device, block, pinned, staging.size, stream))
            after += [(to_host, pinned, block, staging.returning, stream)] * (staging.returning > 0)
            pinned += staging.size
        if words := changed.stop - changed.start:
            offset, (image, sent), copy = 8 * changed.start, self._resident.images, copier.address()
            before += [
                (copy, pinned, image + offset, words),
                (to_device, self._resident.memory.address + offset, pinned, 8 * words, stream),
                (copy, sent + offset, pinned, words),
            ]
        return before, after

    def _joining(self, stream: int, others: list[int]) -> list[Call]:
        """Make the step follow the last one, and the work on its arrays' other streams."""
        record, order_after = self._vendor.address("record"), self._vendor.address("order_after")
        calls: list[Call] = [(order_after, stream, self._queue.latest.handle, 0)]
        for other in others:
            calls.append((record, self._joins.handle, other))
            calls.append((order_after, stream, self._joins.handle, 0))
        return calls


def _name_device_numbers(table: Table, request: Request) -> bool:
    """Tell the table where `grad_scale` and `found_inf` are, if one is on the device."""
    if scale := request.on_device.get("grad_scale"):
        table.scale_address, table.scale_size = scale.address, scale.dtype.itemsize
    if found := request.on_device.get("found_inf"):
        # A float's sign does not make it true.
        table.found_address = found.address
        table.found_bits = (1 << 8 * found.dtype.itemsize - (found.dtype.kind == "f")) - 1
    return bool(scale or found)
