"""A quicker way through Numba's compiler, for the package's own small functions on the CPU.

Numba's stock pipeline would optimise each of them and generate its machine code, only to inline it
into its caller and do both again. This one stops at LLVM's IR, and skips the passes that serve
arrays, which these functions never touch. Nothing imports this file on an untested Numba.
"""

import functools
from collections.abc import Callable

from llvmlite import ir as llvm_ir
from numba import extending, types
from numba.core import codegen, compiler, compiler_machinery, cpu, ir, typed_passes, untyped_passes
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, Signature, infer_global

WORD = llvm_ir.IntType(64)


@compiler_machinery.register_pass(mutates_CFG=False, analysis_only=False)
class PlainNumbers(compiler_machinery.FunctionPass):
    """Type the constant 0 as an int64. Numba would give it a type that holds no other value."""

    _name = "numba_optim_plain_numbers"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: compiler.StateDict) -> bool:
        for block in state.func_ir.blocks.values():
            for assignment in block.find_insts(ir.Assign):
                given = assignment.value
                is_constant = isinstance(given, ir.Global | ir.FreeVar | ir.Const)
                if is_constant and isinstance(given.value, int | float):
                    assignment.value = ir.Const(given.value, given.loc, use_literal_type=False)
        return True


class _Pipeline(compiler.CompilerBase):
    def define_pipelines(self) -> list[compiler_machinery.PassManager]:
        passes = compiler_machinery.PassManager("numba_optim")
        for each in (
            untyped_passes.TranslateByteCode, untyped_passes.FixupArgs, untyped_passes.IRProcessing,
            untyped_passes.DeadBranchPrune, PlainNumbers, typed_passes.NopythonTypeInference,
            typed_passes.NativeLowering, typed_passes.NoPythonBackend,
        ):  # fmt: skip
            passes.add_pass(each, each.__name__)
        passes.finalize()
        return [passes]


class _UnoptimisedLibrary(codegen.JITCodeLibrary):
    def _optimize_functions(self, module: object) -> None:
        pass

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


@functools.cache
def _compile_to_ir(
    function: Callable[..., object], arguments: tuple[types.Type, ...]
) -> compiler.CompileResult:
    """The caller holds Numba's lock."""
    flags, target = compiler.Flags(), cpu_target.target_context
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.forceinline = True
    flags.error_model, flags.fastmath, flags.nrt, flags.boundscheck = "numpy", False, False, False
    library = _UnoptimisedLibrary(target.codegen(), function.__qualname__)
    return compiler.compile_extra(
        target.typing_context, target, function, arguments, None, flags, {}, library, _Pipeline
    )


def register(function: Callable[..., object]) -> None:
    """Make calls to `function` from code for the CPU go through this pipeline."""

    class Template(AbstractTemplate):
        key, metadata = staticmethod(function), {"target": "cpu"}

        def generic(self, arguments: tuple[types.Type, ...], keywords: object) -> Signature:
            return _compile_to_ir(function, tuple(map(types.unliteral, arguments))).signature

    def lower(caller: cpu.CPUContext, builder: object, called: Signature, args: object) -> object:
        compiled = _compile_to_ir(function, called.args)
        caller.add_linking_libs([compiled.library])
        return caller.call_internal(builder, compiled.fndesc, called, args)

    infer_global(function, types.Function(Template))
    extending.lower_builtin(function, types.VarArg(types.Any))(lower)


def build(function: Callable[..., int], name: str) -> tuple[codegen.CodeLibrary, str]:
    """Machine code for a C function of int64s, and its name there."""
    count, target = function.__code__.co_argcount, cpu_target.target_context
    compiled = _compile_to_ir(function, (types.int64,) * count)
    library = target.codegen().create_library(name)
    library.enable_object_caching()
    module = library.create_ir_module(name)
    entry = llvm_ir.Function(module, llvm_ir.FunctionType(WORD, [WORD] * count), name)
    builder = llvm_ir.IRBuilder(entry.append_basic_block())
    _, result = target.call_internal_no_propagate(
        builder, compiled.fndesc, compiled.signature, entry.args
    )
    builder.ret(target.cast(builder, result, compiled.signature.return_type, types.int64))
    # Loops are either written in lanes or run only a few times, so unrolling would only cost time.
    entry.attributes.add("optsize")
    library.add_ir_module(module)
    library.add_linking_library(compiled.library)
    library.finalize()
    return library, name
