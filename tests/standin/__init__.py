"""The Python half of the stand-in GPU runtime: it turns a kernel's IR into host code.

numba-hip or numba-cuda compiles each kernel to a real code object and launches it through
`runtime.c`, which asks this module for something that it can run.
"""

import contextlib
import ctypes
import functools
import hashlib
import json
import os
import re
import struct
import traceback
from pathlib import Path

import llvmlite.binding as llvm

HOST_FUNCTIONS = {
    "llvm.amdgcn.workgroup.id.x": "standin_block",
    "llvm.amdgcn.workitem.id.x": "standin_thread",
    "llvm.amdgcn.s.barrier": "standin_barrier",
    "llvm.nvvm.read.ptx.sreg.ctaid.x": "standin_block",
    "llvm.nvvm.read.ptx.sreg.tid.x": "standin_thread",
    "llvm.nvvm.barrier0": "standin_barrier",
}
_engines = []


class Counts(ctypes.Structure):
    """Totals so far, then the stream and the device of the last launch."""

    _fields_ = tuple(
        (name, ctypes.c_long)
        for name in ("launches", "copies", "bytes", "waits", "allocations", "stream", "device")
    )


@functools.cache
def _find():
    rocm = Path(os.environ.get("ROCM_PATH", "/"), "lib", "libamdhip64.so")
    for name, path in (("hip", str(rocm)), ("cuda", "libcuda.so.1")):
        with contextlib.suppress(OSError):
            if hasattr(library := ctypes.CDLL(path), "standin_counts"):
                return name, library
    return None, None


def target():
    """The target whose runtime is the stand-in, if ROCM_PATH or LD_LIBRARY_PATH leads to one."""
    return _find()[0]


def counts():
    return Counts.in_dll(_find()[1], "standin_counts")


def capturing():
    return ctypes.c_int.in_dll(_find()[1], "standin_capturing")


def _for_host(text):
    text = re.sub(r"^target .*", "", text, flags=re.MULTILINE)
    text = re.sub(r',? addrspace\(\d+\)|amdgpu_kernel | syncscope\("[\w-]+"\)', "", text)
    text = re.sub(r'"target-(cpu|features)"="[^"]*"', "nounwind", text)
    text = text.replace("addrspacecast ", "bitcast ")
    text = re.sub(r'@"?__nv_(\w+)"?', r"@\1", text)  # the C library has the same functions
    for intrinsic, function in HOST_FUNCTIONS.items():
        text = re.sub(rf'@"?{intrinsic}"?\(', f"@{function}(", text)
    return text


def _note_for(image):
    """Where a kernel's IR is kept. A later process may load the kernel from the package's cache."""
    folder = Path(
        _find()[1]._name if target() == "hip" else os.environ["LD_LIBRARY_PATH"].split(":")[0]
    )
    folder = (folder.parent if target() == "hip" else folder) / "kernels"
    folder.mkdir(exist_ok=True)
    return folder / hashlib.sha256(image).hexdigest()


def _remember(image, name, texts):
    draft = _note_for(image).with_suffix(f".{os.getpid()}")
    draft.write_text(json.dumps([name, texts]))
    draft.replace(_note_for(image))


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.POINTER(ctypes.c_void_p))
def _build(image, size, address):
    try:
        name, texts = json.loads(_note_for(ctypes.string_at(image, size)).read_text())
        module, *others = (llvm.parse_assembly(_for_host(text)) for text in texts)
        for other in others:
            module.link_in(other)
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


def _watch_hip():
    from numba.hip.util import comgrutils, llvmutils

    compile_bitcode = comgrutils.compile_bc

    def remembering(bitcode, **options):
        result = compile_bitcode(bitcode, **options)
        text = llvmutils.to_ir(bitcode).decode()
        name = re.search(r'amdgpu_kernel void @"?([\w.$]+)', text)[1]
        _remember(bytes(memoryview(result[0])), name, [text])
        return result

    comgrutils.compile_bc = remembering


def _watch_cuda():
    from numba.cuda.codegen import CUDACodeLibrary

    get_cubin = CUDACodeLibrary.get_cubin

    def remembering(library, *arguments, **options):
        cubin = get_cubin(library, *arguments, **options)
        code = bytes(cubin.code)
        headers, count = struct.unpack_from("<Q12xH", code, 0x28)
        _remember(code[: headers + 64 * count], library._entry_name, library.llvm_strs)
        return cubin

    CUDACodeLibrary.get_cubin = remembering


@functools.cache
def connect():
    """Make launches work, if the stand-in is the runtime. Returns whether it is."""
    name, runtime = _find()
    if name is None:
        return False
    {"hip": _watch_hip, "cuda": _watch_cuda}[name]()
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    for function in HOST_FUNCTIONS.values():
        llvm.add_symbol(function, ctypes.cast(getattr(runtime, function), ctypes.c_void_p).value)
    hook = ctypes.c_void_p.in_dll(runtime, "standin_build")
    hook.value = ctypes.cast(_build, ctypes.c_void_p).value
    return True
