"""Stand-ins for NVIDIA's libraries, so that ONNX Runtime's real CUDA provider loads with no GPU.

Memory is the host's and kernels do nothing, so no result means anything. What does run is the
provider's own code: choosing kernels, checking their inputs, and capturing graphs.
"""

import collections
import os
import subprocess
from pathlib import Path

import onnxruntime

PROVIDER = Path(onnxruntime.__file__).parent / "capi/libonnxruntime_providers_cuda.so"
HEADERS = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "include"

_ALLOCATE = "(void **p, size_t n) { *p = aligned_alloc(512, (n / 512 + 1) * 512); memset(*p, 0, n);"
_COPY = "(void *to, void *from, size_t n, int kind) { if (kind != 3) BLAME; memmove(to, from, n);"
_HANDLE = "(void **p) { *p = malloc(8);"
_BODIES = {
    "cudaMalloc": _ALLOCATE.replace("{", "{ BLAME;"),
    "cudaMallocHost": _ALLOCATE,
    "cudaMemcpy": _COPY,
    "cudaMemcpyAsync": _COPY,
    "cudaStreamSynchronize": "() { BLAME;",
    "cudaDeviceSynchronize": "() { BLAME;",
    "cudaStreamCreateWithFlags": _HANDLE,
    "cudaGraphInstantiate": _HANDLE,
    "cudaStreamBeginCapture": '() { capturing = 1; puts("capture");',
    "cudaStreamEndCapture": "(void *stream, void **graph) { capturing = 0; *graph = malloc(8);",
    "cudaStreamIsCapturing": "(void *stream, int *status) { *status = capturing;",
    "cudaGraphLaunch": '() { puts("replay");',
    "cudaGetDevice": "(int *n) { *n = 0;",
    "cudaGetDeviceCount": "(int *n) { *n = 1;",
    "cuDeviceGetCount": "(int *n) { *n = 1;",
    "cuDeviceTotalMem_v2": "(size_t *n) { *n = 1ul << 34;",
    "cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags": "(int *n) { *n = 1;",
    "cudaMemGetInfo": "(size_t *free, size_t *total) { *free = *total = 1ul << 34;",
    "cudaDeviceGetAttribute": "(int *n, int at) { *n = at == 75 ? 8 : at == 76 ? 0 : 65535;",
    "cudaFuncGetAttributes": """(struct cudaFuncAttributes *a) {
        memset(a, 0, sizeof *a); a->ptxVersion = a->binaryVersion = 80;
        a->maxThreadsPerBlock = 1024;""",
    "cudaGetDeviceProperties": """(struct cudaDeviceProp *p) {
        memset(p, 0, sizeof *p); p->major = 8; p->warpSize = 32; p->multiProcessorCount = 108;
        p->maxThreadsPerBlock = 1024; p->maxThreadsPerMultiProcessor = 2048;
        p->sharedMemPerBlock = 49152; p->sharedMemPerBlockOptin = 166912;
        p->sharedMemPerMultiprocessor = 167936; p->totalGlobalMem = 1ul << 34;
        for (int i = 0; i < 3; i++) p->maxGridSize[i] = 65535, p->maxThreadsDim[i] = 1024;""",
}
_PRELUDE = """
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <driver_types.h>
static int capturing;
#define BLAME if (capturing) printf("forbidden while capturing: %s\\n", __func__)
"""


def build(folder, libraries=None):
    """Write the libraries that the provider links to, or some of them, for LD_LIBRARY_PATH."""
    symbols = collections.defaultdict(
        set, {"libcuda.so.1": {"cuInit", "cuDeviceGet", "cuDeviceGetCount", "cuDeviceTotalMem_v2"}}
    )
    symbols["libcurand.so.10"] = set()
    for line in subprocess.check_output(["nm", "-D", "-u", PROVIDER], text=True).splitlines():
        name, _, library = line.split()[-1].partition("@")
        if library.startswith("libcu") or (name.startswith("cu") and not library):
            symbols[library or "libcuda.so.1"].add(name)
    for library in libraries or symbols:
        functions = [f"long {x}{_BODIES.get(x, '() {')} return 0; }}" for x in symbols[library]]
        (folder / "mock.c").write_text(_PRELUDE + "\n".join(functions))
        (folder / "mock.map").write_text(f"{library} {{ global: *; }};")
        link = f"-Wl,-soname,{library},--version-script=mock.map"
        command = ["cc", "-w", "-shared", "-fPIC", f"-I{HEADERS}", "mock.c", "-o", library, link]
        subprocess.run(command, cwd=folder, check=True)
    return folder
