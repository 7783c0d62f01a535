"""A quicker way through Numba's compiler, for the package's own small functions on the CPU.

Numba would optimise each of them and generate its machine code, only to inline it into its
caller and do both again. A fragment stops at LLVM's IR. It also skips the passes and the imports
that serve arrays, which these functions never touch. Together that is three times quicker.
"""

import functools
from collections.abc import Callable

from numba import extending, types
from numba.core import (
    codegen,
    compiler,
    compiler_machinery,
    cpu,
    ir,
    typed_passes,
    typing,
    untyped_passes,
)
from numba.core.registry import cpu_target
from numba.core.typing.templates import (
    AbstractTemplate,
    Registry,
    RegistryLoader,
    Signature,
    infer_global,
)


@compiler_machinery.register_pass(mutates_CFG=False, analysis_only=False)
class PlainNumbers(compiler_machinery.FunctionPass):
    """Numba gives each constant a type of its own, which a variable would then be stuck with."""

    _name = "numba_optim_plain_numbers"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: compiler.StateDict) -> bool:
        for block in state.func_ir.blocks.values():
            for assignment in block.find_insts(ir.Assign):
                given = assignment.value
                if isinstance(given, ir.Global | ir.FreeVar | ir.Const) and isinstance(
                    given.value, int | float
                ):
                    assignment.value = ir.Const(given.value, given.loc, use_literal_type=False)
        return True


class _Pipeline(compiler.CompilerBase):
    def define_pipelines(self) -> list[compiler_machinery.PassManager]:
        passes = compiler_machinery.PassManager("fragment")
        for each in (
            untyped_passes.TranslateByteCode, untyped_passes.FixupArgs, untyped_passes.IRProcessing,
            untyped_passes.DeadBranchPrune, PlainNumbers, typed_passes.NopythonTypeInference,
            typed_passes.NativeLowering, typed_passes.NoPythonBackend,
        ):  # fmt: skip
            passes.add_pass(each, each.__name__)
        passes.finalize()
        return [passes]


class _Typing(typing.Context):
    def install_registry(self, registry: Registry, *args: object, **options: object) -> None:
        """Leave out the methods of strings, lists and arrays: to list them is to load them."""
        loader = self._registries.setdefault(registry, RegistryLoader(registry))
        for template in loader.new_registrations("attributes"):
            if not hasattr(template, "_overload_func"):
                self.insert_attributes(template(self))
        super().install_registry(registry, *args, **options)

    def load_additional_registries(self) -> None:
        from numba.core.typing import mathdecl

        self.install_registry(mathdecl.registry)


class _Target(cpu.CPUContext):
    def get_function(self, function: object, signature: Signature, **options: object) -> object:
        """A built-in that Numba writes in Python is compiled by, and known to, its own context."""
        try:
            return super().get_function(function, signature, **options)
        except NotImplementedError:
            theirs = cpu_target.target_context
            found, library = theirs.get_function(function, signature), self.active_code_library

            def emit(builder: object, args: object, loc: object = None) -> object:
                with theirs.push_code_library(library):
                    return found(builder, args, loc)

            return emit

    def post_lowering(self, module: object, library: object) -> None:
        """There is no memory to manage, so Numba's run time is not linked in."""

    def load_additional_registries(self) -> None:
        from numba.cpython import builtins, iterators, mathimpl, numbers, rangeobj, tupleobj  # noqa

        self.install_registry(mathimpl.registry)


class _Unoptimised(codegen.JITCodeLibrary):
    def _optimize_functions(self, module: object) -> None:
        pass

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


@functools.cache
def context() -> cpu.CPUContext:
    return _Target(_Typing())


@functools.cache
def fragment(
    function: Callable[..., object], arguments: tuple[types.Type, ...]
) -> compiler.CompileResult:
    """The caller holds Numba's lock."""
    flags, target = compiler.Flags(), context()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.forceinline = True
    flags.error_model, flags.fastmath, flags.nrt, flags.boundscheck = "numpy", False, False, False
    library = _Unoptimised(target.codegen(), function.__qualname__)
    return compiler.compile_extra(
        target.typing_context, target, function, arguments, None, flags, {}, library, _Pipeline
    )


def register(function: Callable[..., object]) -> None:
    """Make calls to `function` from code for the CPU go to its fragment."""

    class Template(AbstractTemplate):
        key, metadata = staticmethod(function), {"target": "cpu"}

        def generic(self, arguments: tuple[types.Type, ...], keywords: object) -> Signature:
            return fragment(function, tuple(map(types.unliteral, arguments))).signature

    def lower(
        caller: cpu.CPUContext, builder: object, signature: Signature, args: object
    ) -> object:
        compiled = fragment(function, signature.args)
        caller.add_linking_libs([compiled.library])
        return caller.call_internal(builder, compiled.fndesc, signature, args)

    infer_global(function, types.Function(Template))
    extending.lower_builtin(function, types.VarArg(types.Any))(lower)
