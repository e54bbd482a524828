// Kernels, from torch through the runtime and from Triton through the driver. They have a name and do nothing.
#include "double.h"
#include <cuda.h>
#include <dlfcn.h>
#include <stdio.h>

#define NAME_SLOTS (1 << 18)  // Several times the kernels in torch.

typedef struct { dim3 grid, block; size_t shared; cudaStream_t stream; } Configuration;
static __thread Configuration pushed[8];
static __thread int depth;
static struct Named { const void *function; const char *name; } names[NAME_SLOTS];

static struct Named *slot_of(const void *function) {
    size_t slot = ((uintptr_t)function >> 4) % NAME_SLOTS;
    while (names[slot].function && names[slot].function != function) slot = (slot + 7919) % NAME_SLOTS;
    return &names[slot];
}

static cudaError_t launch_kernel(const char *name, dim3 grid, dim3 block, cudaStream_t stream) {
    uint64_t threads = (uint64_t)block.x * block.y * block.z;
    if (!grid.x || !grid.y || !grid.z || grid.y > 65535 || grid.z > 65535 || !threads || threads > 1024)
        return fail(cudaErrorInvalidConfiguration);
    return launch(stream, name ? name : "kernel");
}

// The calls that nvcc writes.
void **__cudaRegisterFatBinary(void *binary) { return binary; }
void __cudaRegisterFunction(void **binary, const void *function, char *symbol, const char *name) {
    *slot_of(function) = (struct Named){function, name};
}
cudaError_t __cudaGetKernel(const void **kernel, const void *function) { *kernel = function; return cudaSuccess; }

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
    pushed[depth++] = (Configuration){grid, block, shared, stream};
    return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, cudaStream_t *stream) {
    Configuration top = pushed[--depth];
    *grid = top.grid, *block = top.block, *shared = top.shared, *stream = top.stream;
    return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void *function, dim3 grid, dim3 block, void **arguments, size_t shared, cudaStream_t stream) {
    return launch_kernel(slot_of(function)->name, grid, block, stream);
}
__typeof__(cudaLaunchKernel) __cudaLaunchKernel __attribute__((alias("cudaLaunchKernel")));
__typeof__(cudaLaunchKernel) cudaLaunchCooperativeKernel __attribute__((alias("cudaLaunchKernel")));

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *function, void **arguments) {
    return launch_kernel(slot_of(function)->name, config->gridDim, config->blockDim, config->stream);
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *out, const void *function) {
    *out = (struct cudaFuncAttributes){.maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = 90, .binaryVersion = 90};
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *function, int threads,
                                                                   size_t shared, unsigned flags) {
    *blocks = 2;
    return cudaSuccess;
}

// The driver. Its errors have the runtime's numbers, but do not stay behind for cudaGetLastError.
static CUresult from_runtime(cudaError_t error) { return error ? (CUresult)cudaGetLastError() : CUDA_SUCCESS; }
static CUcontext context_of(int device) { return (CUcontext)(uintptr_t)(device + 1); }

static CUresult unwritten(void) {
    fputs("The CUDA lane lacks a driver call that was looked up by name; add it in tests/cuda_lane.\n", stderr);
    return CUDA_ERROR_NOT_SUPPORTED;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **out, unsigned version, unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *status) {
    char newer[128];
    snprintf(newer, sizeof newer, "%s_v2", name);
    *out = dlsym(RTLD_DEFAULT, name) ?: dlsym(RTLD_DEFAULT, newer) ?: unwritten;
    if (status) *status = cudaDriverEntryPointSuccess;
    return cudaSuccess;
}

CUresult cuDriverGetVersion(int *version) { return from_runtime(cudaDriverGetVersion(version)); }
CUresult cuGetErrorString(CUresult error, const char **text) { *text = cudaGetErrorString((cudaError_t)error); return CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { *device = ordinal; return CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int *count) { *count = device_count(); return CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice *device) { *device = current_device; return CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext context) { return context ? from_runtime(cudaSetDevice((uintptr_t)context - 1)) : CUDA_SUCCESS; }
CUresult cuCtxGetLimit(size_t *value, CUlimit limit) { *value = 1 << 20; return CUDA_SUCCESS; }

CUresult cuCtxGetCurrent(CUcontext *context) {
    *context = has_context(current_device) ? context_of(current_device) : NULL;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    return from_runtime(cudaDeviceGetAttribute(value, (enum cudaDeviceAttr)attribute, device));
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    *context = context_of(device);
    return from_runtime(touch(device));
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
    *flags = 0, *active = has_context(device);
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *out, CUpointer_attribute attribute, CUdeviceptr address) {
    if (attribute != CU_POINTER_ATTRIBUTE_DEVICE_POINTER) return unwritten();
    *(CUdeviceptr *)out = address;
    return place_of((void *)address) == PAGEABLE ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

// A module belongs to the context that loaded it, and so do its functions.
struct CUmod_st { int device; };
struct CUfunc_st { int device; char *name; };

CUresult cuModuleLoadData(CUmodule *out, const void *image) {
    *out = malloc(sizeof **out);
    (*out)->device = current_device;
    lane_counters[MODULES]++;
    return from_runtime(touch(current_device));
}

CUresult cuModuleLoad(CUmodule *out, const char *path) { return cuModuleLoadData(out, path); }

CUresult cuModuleGetFunction(CUfunction *out, CUmodule module, const char *name) {
    *out = malloc(sizeof **out);
    **out = (struct CUfunc_st){module->device, strdup(name)};
    return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
    *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : attribute == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0;
    return CUDA_SUCCESS;
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, CUfunction function, int threads, size_t shared) {
    *blocks = 2;
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared, CUstream stream, void **arguments, void **extra) {
    if (function->device != current_device) return CUDA_ERROR_INVALID_HANDLE;
    return from_runtime(launch_kernel(function->name, (dim3){grid_x, grid_y, grid_z}, (dim3){block_x, block_y, block_z}, stream));
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **arguments, void **extra) {
    return cuLaunchKernel(function, config->gridDimX, config->gridDimY, config->gridDimZ, config->blockDimX,
                          config->blockDimY, config->blockDimZ, config->sharedMemBytes, config->hStream, arguments, extra);
}
