"""One kernel of every kind, between them using every feature and format."""

from numba_optim._kernels import scalars
from numba_optim._kernels.element import Features, Variant
from numba_optim._kernels.memory import Format
from numba_optim._targets import gpu_kernels

F64, F32, F16, BF16 = map(Format, ("float64", "float32", "float16", "bfloat16"))
BOUND = Format("float32", uniform=True)
ALL = Features(*[True] * len(Features._fields))


def variant(*formats, **options):
    return Variant((*formats, *[None] * (12 - len(formats))), **options)


PLAIN = variant(F32, F32, F32, F32)
UPDATES = {
    "float32": PLAIN,
    "float16 with master weights": variant(F16, F16, F32, F32, None, F32),
    "bfloat16, stochastic": variant(*[BF16] * 4, features=Features(stochastic=True)),
    "float64": variant(*[F64] * 4),
    "every option": variant(F16, BF16, F16, BF16, BF16, F32, BOUND, F32, features=ALL),
    "strided": variant(
        Format("float32", swapped=True), F64, F32, F32, strided=True, real_gradient=True
    ),
    "outputs": variant(*[F64] * 4, *[None] * 4, *[F64] * 3, F16),
}
KERNELS = {
    **{f"update: {name}": (gpu_kernels.update_source, each) for name, each in UPDATES.items()},
    "norm": (gpu_kernels.measure_source, PLAIN.for_measuring(), True),
    "finite check, strided": (
        gpu_kernels.measure_source,
        UPDATES["strided"].for_measuring(),
        False,
    ),
    **{
        f"decide: {algorithm.__name__}": (gpu_kernels.decide_source, algorithm)
        for algorithm in (scalars.adam, scalars.radam, scalars.transformers_adamw)
    },
    "scatter": (gpu_kernels.scatter_source,),
}
