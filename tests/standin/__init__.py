"""The Python half of the stand-in HIP runtime: it turns a kernel's AMDGPU IR into host code.

numba-hip compiles each kernel to a real code object and launches it through `runtime.c`, which
asks this module for something that it can run.
"""

import ctypes
import functools
import os
import re
import traceback
from pathlib import Path

import llvmlite.binding as llvm

HOST_FUNCTIONS = {
    "llvm.amdgcn.workgroup.id.x": "standin_block",
    "llvm.amdgcn.workitem.id.x": "standin_thread",
    "llvm.amdgcn.s.barrier": "standin_barrier",
}
bitcode_of = {}  # by code object
_engines = []


class Counts(ctypes.Structure):
    """Totals so far, then the stream and the device of the last launch."""

    _fields_ = tuple(
        (name, ctypes.c_long)
        for name in ("launches", "copies", "bytes", "waits", "allocations", "stream", "device")
    )


@functools.cache
def runtime():
    """The loaded stand-in, or None if ROCM_PATH does not hold one."""
    path = Path(os.environ.get("ROCM_PATH", ""), "lib", "libamdhip64.so")
    library = ctypes.CDLL(str(path)) if path.is_absolute() and path.exists() else None
    return library if hasattr(library, "standin_counts") else None


def counts():
    return Counts.in_dll(runtime(), "standin_counts")


def _for_host(text):
    text = re.sub(r"^target .*", "", text, flags=re.MULTILINE)
    text = re.sub(r',? addrspace\(\d+\)|amdgpu_kernel | syncscope\("[\w-]+"\)', "", text)
    text = re.sub(r'"target-(cpu|features)"="[^"]*"', "nounwind", text)
    text = text.replace("addrspacecast ", "bitcast ")
    for intrinsic, function in HOST_FUNCTIONS.items():
        text = text.replace(f"@{intrinsic}(", f"@{function}(")
    return text


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.POINTER(ctypes.c_void_p))
def _build(image, size, address):
    from numba.hip.util import llvmutils

    try:
        text = llvmutils.to_ir(bitcode_of[ctypes.string_at(image, size)]).decode()
        name = re.search(r'amdgpu_kernel void @"?([\w.$]+)', text)[1]
        module = llvm.parse_assembly(_for_host(text))
        module.triple = llvm.get_process_triple()
        types = [str(argument.type) for argument in module.get_function(name).arguments]
        assert set(types) == {"i64"}, f"the stand-in passes only int64 arguments, not {types}"
        machine = llvm.Target.from_default_triple().create_target_machine(
            llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), opt=0
        )
        # Drop the library's code for other axes, whose intrinsics the host does not have.
        builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(1))
        builder.getModulePassManager().run(module, builder)
        engine = llvm.create_mcjit_compiler(module, machine)
        engine.finalize_object()
        _engines.append(engine)
        address[0] = engine.get_function_address(name)
    except Exception:  # it cannot pass through C, so the launch fails instead
        traceback.print_exc()
        return 0
    return len(types)


@functools.cache
def connect():
    """Make launches work, if the stand-in is the runtime. Returns whether it is."""
    if runtime() is None:
        return False
    from numba.hip.util import comgrutils

    compile_bitcode = comgrutils.compile_bc

    def remembering(bitcode, **options):
        result = compile_bitcode(bitcode, **options)
        bitcode_of[bytes(memoryview(result[0]))] = bitcode
        return result

    comgrutils.compile_bc = remembering
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    for function in HOST_FUNCTIONS.values():
        llvm.add_symbol(function, ctypes.cast(getattr(runtime(), function), ctypes.c_void_p).value)
    hook = ctypes.c_void_p.in_dll(runtime(), "standin_build")
    hook.value = ctypes.cast(_build, ctypes.c_void_p).value
    return True
