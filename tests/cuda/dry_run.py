"""Loads the real CUDA provider of onnxruntime-gpu over libraries that do nothing. Needs gcc and CUDA 13's headers.

That shows whether a graph opens, where its nodes are placed, and how often a run launches or waits. It says nothing
about numbers, races or speed.
"""

import ctypes
import functools
import mmap
import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from ortlab._base.ort_internals import ort

PROVIDER = Path(ort.__file__).parent / "capi" / "libonnxruntime_providers_cuda.so"
_DNN = """
int cudnnCreate(void **handle) { *handle = handle; return 0; }
long cudnnGetVersion() { return 91000; }
const char *cudnnGetErrorString() { return "dry run"; }
"""
LIBRARIES = {  # the names of its functions, and those that do more than succeed
    "libcudart.so.13": (r"(__)?cuda(?!Error)[A-Z]\w+", Path(__file__).with_suffix(".c").read_text()),
    "libcuda.so.1": (r"cu[A-Z]\w+", ""),
    "libcublas.so.13": (r"cublas(?!Lt)[A-Z]\w+", ""),
    "libcublasLt.so.13": (r"cublasLt[A-Z]\w+", ""),
    "libcurand.so.10": (r"curand[A-Z]\w+", ""),
    "libcudnn.so.9": (r"cudnn[A-Z]\w+", _DNN),
}
_CPU, _CUDA = 1, 2  # DLPack's numbers


class Counts(NamedTuple):
    launches: int
    waits: int
    copies_to_host: int


@functools.cache
def load():
    with PROVIDER.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as library:
        names = {name[1:].decode() for name in re.findall(rb"\0(?:__)?cu\w{3,70}(?=\0)", library)}
    headers = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include")
    loaded = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, (pattern, source) in LIBRARIES.items():
            missing = (each for each in sorted(names) if re.fullmatch(pattern, each) and f"{each}(" not in source)
            source += "".join(f"int {each}() {{ return 0; }}\n" for each in missing)
            options = ["-shared", "-fPIC", "-w", f"-I{headers}", f"-Wl,-soname,{name},--default-symver"]
            command = ["gcc", *options, "-o", Path(folder, name), "-x", "c", "-"]
            subprocess.run(command, input=source, text=True, check=True)
            loaded[name] = ctypes.CDLL(str(Path(folder, name)))
    return (ctypes.c_long * 3).in_dll(loaded["libcudart.so.13"], "counts")


def counts_of(run):
    before = list(load())
    run()
    return Counts(*(now - earlier for now, earlier in zip(load(), before, strict=True)))


_POINTER_OF = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _relabelled(capsule, device_type):
    tensor = _POINTER_OF(capsule, b"dltensor")
    ctypes.c_int.from_address(tensor + ctypes.sizeof(ctypes.c_void_p)).value = device_type
    return capsule


as_if_on_gpu = functools.partial(_relabelled, device_type=_CUDA)
as_if_on_cpu = functools.partial(_relabelled, device_type=_CPU)
