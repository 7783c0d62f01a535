"""Writing the table that tells the kernels about a step."""

from collections.abc import Callable
from typing import NamedTuple

from .._kernels.element import Variant
from .._kernels.scalars import Hyper
from .._kernels.table import GROUP, GROUP_BYTES, HEADER, HEADER_BYTES, ROW, ROW_BYTES
from .geometry import Geometry, geometry_of
from .protocol import Job, Step

# Chunks depend on an array's size alone, so sums of them do not depend on threads or device.
SMALLEST_CHUNK = 4096
MOST_CHUNKS = 2048


class Batch(NamedTuple):
    """Adjacent rows that one kernel serves."""

    variant: Variant
    first_row: int
    rows: int
    first_chunk: int
    chunks: int


class Table(NamedTuple):
    content: bytes
    size: int  # with the room for the partial sums, which follow the content
    rows_offset: int
    elements: int
    batches: list[Batch]
    slots: list[int]  # of the rows


def pack_hypers(hypers: list[Hyper]) -> bytes:
    return b"".join([GROUP.pack(*hyper, 0.0) for hyper in hypers])


def plan(
    step: Step,
    needs_alignment: bool,
    kernels: Callable[[Variant], tuple[int, int]] = lambda variant: (0, 0),
) -> Table:
    """Lay the step out. `kernels` gives the addresses of a variant's update and measure."""
    by_variant: dict[Variant, list[tuple[Job, Geometry]]] = {}
    for job in step.jobs:
        geometry = geometry_of(job, needs_alignment)
        by_variant.setdefault(geometry.variant, []).append((job, geometry))
    rows_offset = HEADER_BYTES + GROUP_BYTES * len(step.hypers)
    end = rows_offset + ROW_BYTES * len(step.jobs)
    rows, axes, batches, slots = [], [], [], []  # type: ignore[var-annotated]
    elements = chunks = 0
    for variant, members in by_variant.items():
        first_row, first_chunk, functions = len(rows), chunks, kernels(variant)
        for job, (_, size, axis_count, packed_axes) in members:
            chunk = SMALLEST_CHUNK * max(1, -(-size // (SMALLEST_CHUNK * MOST_CHUNKS)))
            rows.append(
                ROW.pack(
                    *[view.address if view else 0 for view in job.operands], job.first_number,
                    size, elements, chunk, chunks, job.group, job.slot, job.step, job.key,
                    axis_count, end, job.rows.address if job.rows else 0, *functions, 0, 0.0,
                )
            )  # fmt: skip
            axes.append(packed_axes)
            slots.append(job.slot)
            elements += size
            chunks += -(-size // chunk)
            end += len(packed_axes)
        batches.append(Batch(variant, first_row, len(members), first_chunk, chunks - first_chunk))
    header = HEADER.pack(
        len(rows), rows_offset, end, elements, len(step.hypers),
        step.counts.address if step.counts else 0, step.measure, 0, step.found_inf is True,
        step.grad_scale if isinstance(step.grad_scale, float) else 1.0, 0.0,
    )  # fmt: skip
    content = b"".join([header, pack_hypers(step.hypers), *rows, *axes])
    return Table(content, end + 8 * chunks, rows_offset, elements, batches, slots)
