"""Build every kernel for the architecture in STANDIN_ARCH, and print facts about them as JSON."""

import json
import os
import re
import subprocess
import tempfile
from pathlib import Path

import standin
from gpu_kernel_list import KERNELS, barrier_after_a_branch, barriers_in

from numba_optim._gpu import hip
from numba_optim._gpu.kernels import Dialect


def element_loop(lines):
    """The instructions of the shortest loop that holds a 128-bit store."""
    places = {
        int(match[1], 16): k
        for k, line in enumerate(lines)
        if (match := re.search(r"// (\w+):", line))
    }
    first = min(places)
    loops = []
    for end, line in enumerate(lines):
        if jump := re.search(r"s_c?branch.*\+0x(\w+)>", line):
            body = lines[places[first + int(jump[1], 16)] : end + 1]
            if any(re.search(r"global_store_(dwordx4|b128)", each) for each in body):
                loops.append(body)
    return min(loops, key=len, default=[])


def facts(code_object):
    from rocm import comgr

    metadata = comgr.parse_code_obj_metadata(code_object, len(code_object))
    kernel = metadata["amdhsa.kernels"][0]
    with tempfile.NamedTemporaryFile() as file:
        file.write(code_object)
        file.flush()
        objdump = Path(os.environ["ROCM_PATH"], "llvm", "bin", "llvm-objdump")
        listing = subprocess.run(
            [objdump, "-d", file.name], capture_output=True, text=True, check=True
        )
    lines = [line.strip() for line in listing.stdout.splitlines() if line.startswith("\t")]
    return {
        "target": metadata["amdhsa.target"],
        "vgprs": int(kernel[".vgpr_count"]),
        "sgprs": int(kernel[".sgpr_count"]),
        "scratch": int(kernel[".private_segment_fixed_size"]),
        "spills": int(kernel[".vgpr_spill_count"]) + int(kernel[".sgpr_spill_count"]),
        "all": [line.split()[0] for line in lines],
        "loop": [line.split()[0] for line in element_loop(lines)],
    }


if __name__ == "__main__":
    assert standin.connect(), "ROCM_PATH must hold the stand-in runtime"
    report = {}
    vendor = hip.bind()
    for name, (source, *settings) in {**KERNELS, "split": (barrier_after_a_branch,)}.items():
        function = source(Dialect(vendor.api, vendor.native_float16), *settings)
        code, _ = vendor.build(function, 0)
        barriers = {"source": barriers_in(function), "optimised": standin.barriers_in(code)}
        report[name] = {**facts(code), "barriers": barriers}
    print(json.dumps(report))
