/* A stand-in for libcuda.so.1: CUDA's names for the streams, memory and launches of runtime.c. */
#include "runtime.c"

#include <dlfcn.h>

enum { NOT_SUPPORTED = 801, CONTEXT = 16 };
static __thread long contexts[64];
static __thread int depth;

static int unsupported(void) { return NOT_SUPPORTED; }

/* cuda.core wants an address even for the functions that it never calls. */
int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *status) {
  Dl_info self;
  dladdr(standin_block, &self);
  *function = dlsym(dlopen(self.dli_fname, RTLD_NOW), name) ?: unsupported;
  return OK;
}

#define SAME(cuda, hip) int cuda() __attribute__((alias(#hip)));
SAME(cuInit, hipInit)
SAME(cuDeviceGet, hipDeviceGet)
SAME(cuDeviceGetCount, hipGetDeviceCount)
SAME(cuDeviceGetName, hipDeviceGetName)
SAME(cuDeviceGetUuid, hipDeviceGetUuid)
SAME(cuDevicePrimaryCtxRetain, hipDevicePrimaryCtxRetain)
SAME(cuCtxSynchronize, hipDeviceSynchronize)
SAME(cuStreamCreate, hipStreamCreateWithFlags)
SAME(cuStreamDestroy, hipStreamDestroy)
SAME(cuStreamSynchronize, hipStreamSynchronize)
SAME(cuStreamWaitEvent, hipStreamWaitEvent)
SAME(cuStreamIsCapturing, hipStreamIsCapturing)
SAME(cuEventCreate, hipEventCreateWithFlags)
SAME(cuEventDestroy, hipEventDestroy)
SAME(cuEventRecord, hipEventRecord)
SAME(cuEventQuery, hipEventQuery)
SAME(cuEventSynchronize, hipEventSynchronize)
SAME(cuMemAlloc, hipMalloc)
SAME(cuMemFree, hipFree)
SAME(cuMemHostAlloc, hipHostAlloc)
SAME(cuMemFreeHost, hipHostFree)
SAME(cuMemGetInfo, hipMemGetInfo)
SAME(cuMemsetD8, hipMemsetD8)
SAME(cuMemcpyHtoD, hipMemcpyHtoD)
SAME(cuMemcpyDtoD, hipMemcpyDtoD)
SAME(cuMemcpyDtoH, hipMemcpyDtoH)
SAME(cuMemcpyHtoDAsync, hipMemcpyHtoDAsync)
SAME(cuMemcpyDtoHAsync, hipMemcpyDtoHAsync)
SAME(cuPointerGetAttribute, hipPointerGetAttribute)
SAME(cuFuncGetAttribute, hipFuncGetAttribute)
SAME(cuKernelGetAttribute, hipFuncGetAttribute)
SAME(cuLaunchKernel, hipModuleLaunchKernel)
SAME(cuMemAlloc_v2, hipMalloc)
SAME(cuMemFree_v2, hipFree)
SAME(cuMemsetD8_v2, hipMemsetD8)
SAME(cuMemcpyHtoDAsync_v2, hipMemcpyHtoDAsync)
SAME(cuMemcpyDtoHAsync_v2, hipMemcpyDtoHAsync)
SAME(cuEventDestroy_v2, hipEventDestroy)

int cuDriverGetVersion(int *version) { *version = 12090; return OK; }
int cuDevicePrimaryCtxRelease(int number) { return OK; }
int cuDeviceGetAttribute(int *value, int attribute, int number) {
  enum { MAJOR = 75, MINOR = 76 };
  *value = attribute == MAJOR ? 8 : attribute == MINOR ? 0 : 64;
  return OK;
}

static int activate(void) { device = contexts[depth] ? contexts[depth] - CONTEXT : 0; return OK; }
int cuCtxGetCurrent(long *context) { *context = contexts[depth]; return OK; }
int cuCtxSetCurrent(long context) { contexts[depth] = context; return activate(); }
int cuCtxPushCurrent(long context) { contexts[++depth] = context; return activate(); }
int cuCtxPopCurrent(long *context) { *context = contexts[depth]; contexts[depth] = 0; depth -= depth > 0; return activate(); }
int cuCtxGetDevice(int *number) { *number = device; return OK; }

/* A kernel is found by its code, up to the end of the section headers. Names repeat between processes. */
int cuLibraryLoadData(Module **library, const char *elf) {
  size_t size = *(uint64_t *)(elf + 0x28) + 64 * *(uint16_t *)(elf + 0x3C);
  *library = calloc(1, sizeof(Module) + size);
  memcpy((*library)->image, elf, (*library)->size = size);
  return OK;
}
int cuLibraryUnload(Module *library) { return OK; }
int cuKernelGetFunction(Module **function, Module *kernel) { *function = kernel; return OK; }
int cuLibraryGetKernel(Module **kernel, Module *library, const char *name) { *kernel = library; return OK; }

int cuModuleLoadData(Module **module, const char *code) { return cuLibraryLoadData(module, code); }
int cuModuleGetFunction(Module **kernel, Module *module, const char *name) { return cuLibraryGetKernel(kernel, module, name); }

typedef struct { unsigned grid[3], block[3], shared; long stream; } Launch;
int cuLaunchKernelEx(const Launch *l, Module *kernel, int64_t **arguments, void **extra) {
  return hipModuleLaunchKernel(kernel, l->grid[0], l->grid[1], l->grid[2], l->block[0], l->block[1],
                               l->block[2], l->shared, l->stream, arguments, extra);
}

int cuGetErrorName(int error, const char **text) { *text = "stand-in error"; return OK; }
int cuGetErrorString(int error, const char **text) { return cuGetErrorName(error, text); }
