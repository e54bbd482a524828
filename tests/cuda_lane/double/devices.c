// Devices, each thread's current one, contexts, errors and the counters.
#include "double.h"
#include <stdio.h>

_Atomic uint64_t lane_counters[COUNTERS];
_Atomic uint64_t lane_contexts;  // A bit for each device, numbered as if CUDA_VISIBLE_DEVICES were not set.
void (*lane_observer)(const char *kind, const char *name);
__thread int current_device;
static __thread cudaError_t last_error;
static pthread_mutex_t mutex = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static int visible[MAX_DEVICES], visible_count;
static bool forked_after_use;

int lock(void) { return pthread_mutex_lock(&mutex); }
void unlock(int *held) { pthread_mutex_unlock(&mutex); }
cudaError_t fail(cudaError_t error) { return last_error = error; }

void observe(const char *kind, const char *name) {
    void (*observer)(const char *, const char *) = lane_observer;
    if (observer) observer(kind, name);
}

static void after_fork(void) {
    mutex = (pthread_mutex_t)PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
    forked_after_use = lane_contexts != 0;
    lane_observer = NULL;
}

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, NULL, after_fork); }

static double setting(const char *name, double otherwise) { return getenv(name) ? atof(getenv(name)) : otherwise; }

size_t capacity(void) { return setting("CUDA_LANE_MEMORY_GB", 80) * (1ull << 30); }

// The environment is read until the first context exists, so that a fork server's children can choose their own.
int device_count(void) {
    if (lane_contexts) return visible_count;
    LOCKED;
    int installed = setting("CUDA_LANE_DEVICES", 1), count = 0;
    char *list = getenv("CUDA_VISIBLE_DEVICES"), *end;
    for (; count < installed && count < MAX_DEVICES; count++) {
        visible[count] = list ? strtol(list, &end, 10) : count;
        if (list && (end == list || visible[count] < 0 || visible[count] >= installed)) break;
        if (list) list = end + (*end == ',');
    }
    return visible_count = count;
}

static bool exists(int device) { return device >= 0 && device < device_count(); }

bool has_context(int device) { return exists(device) && lane_contexts >> visible[device] & 1; }

cudaError_t touch(int device) {
    if (forked_after_use) return fail(cudaErrorInitializationError);
    if (!exists(device)) return fail(cudaErrorInvalidDevice);
    if (!has_context(device)) lane_contexts |= 1ull << visible[device];
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count) { return (*count = device_count()) ? cudaSuccess : fail(cudaErrorNoDevice); }
cudaError_t cudaGetDevice(int *device) { *device = current_device; return cudaSuccess; }
cudaError_t cudaSetDevice(int device) { TRY(touch(device)); current_device = device; return cudaSuccess; }
cudaError_t cudaDriverGetVersion(int *version) { *version = CUDART_VERSION; return cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int *version) { *version = CUDART_VERSION; return cudaSuccess; }
cudaError_t cudaDeviceCanAccessPeer(int *can, int device, int peer) { *can = device != peer; return cudaSuccess; }
cudaError_t cudaPeekAtLastError(void) { return last_error; }

cudaError_t cudaGetLastError(void) {
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

cudaError_t cudaDeviceGetPCIBusId(char *name, int length, int device) {
    snprintf(name, length, "0000:%02x:00.0", device + 1);
    return cudaSuccess;
}

// An H100 SXM: the field of cudaDeviceProp, the attribute and the value.
#define H100(X) \
    X(major, ComputeCapabilityMajor, 9) \
    X(minor, ComputeCapabilityMinor, 0) \
    X(multiProcessorCount, MultiProcessorCount, 132) \
    X(warpSize, WarpSize, 32) \
    X(maxThreadsPerBlock, MaxThreadsPerBlock, 1024) \
    X(maxThreadsPerMultiProcessor, MaxThreadsPerMultiProcessor, 2048) \
    X(maxBlocksPerMultiProcessor, MaxBlocksPerMultiprocessor, 32) \
    X(maxThreadsDim[0], MaxBlockDimX, 1024) \
    X(maxThreadsDim[1], MaxBlockDimY, 1024) \
    X(maxThreadsDim[2], MaxBlockDimZ, 64) \
    X(maxGridSize[0], MaxGridDimX, 2147483647) \
    X(maxGridSize[1], MaxGridDimY, 65535) \
    X(maxGridSize[2], MaxGridDimZ, 65535) \
    X(regsPerBlock, MaxRegistersPerBlock, 65536) \
    X(regsPerMultiprocessor, MaxRegistersPerMultiprocessor, 65536) \
    X(sharedMemPerBlock, MaxSharedMemoryPerBlock, 49152) \
    X(sharedMemPerBlockOptin, MaxSharedMemoryPerBlockOptin, 232448) \
    X(sharedMemPerMultiprocessor, MaxSharedMemoryPerMultiprocessor, 233472) \
    X(reservedSharedMemPerBlock, ReservedSharedMemoryPerBlock, 1024) \
    X(totalConstMem, TotalConstantMemory, 65536) \
    X(l2CacheSize, L2CacheSize, 52428800) \
    X(memoryBusWidth, GlobalMemoryBusWidth, 5120) \
    X(unifiedAddressing, UnifiedAddressing, 1) \
    X(cooperativeLaunch, CooperativeLaunch, 1) \
    X(clusterLaunch, ClusterLaunch, 1)

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    if (!exists(device)) return fail(cudaErrorInvalidDevice);
    *properties = (struct cudaDeviceProp){.name = "NVIDIA H100 80GB HBM3", .totalGlobalMem = capacity()};
    properties->pciBusID = properties->uuid.bytes[15] = visible[device] + 1;
#define SET(field, attribute, value) properties->field = value;
    H100(SET)
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *out, enum cudaDeviceAttr attribute, int device) {
    if (!exists(device)) return fail(cudaErrorInvalidDevice);
    switch (attribute) {
#define GET(field, attribute, value) case cudaDevAttr##attribute: *out = value; break;
        H100(GET)
        GET(, ClockRate, 1980000)
        GET(, MemoryClockRate, 2619000)
        default: *out = 0;
    }
    return cudaSuccess;
}

// torch and its users match on CUDA's own wording.
#define ERRORS(X) \
    X(cudaSuccess, "no error") \
    X(cudaErrorInvalidValue, "invalid argument") \
    X(cudaErrorMemoryAllocation, "out of memory") \
    X(cudaErrorInitializationError, "initialization error") \
    X(cudaErrorInvalidConfiguration, "invalid configuration argument") \
    X(cudaErrorNoDevice, "no CUDA-capable device is detected") \
    X(cudaErrorInvalidDevice, "invalid device ordinal") \
    X(cudaErrorInvalidResourceHandle, "invalid resource handle") \
    X(cudaErrorIllegalState, "the operation cannot be performed in the present state") \
    X(cudaErrorNotSupported, "operation not supported") \
    X(cudaErrorStreamCaptureUnsupported, "operation not permitted when stream is capturing") \
    X(cudaErrorStreamCaptureInvalidated, "operation failed due to a previous error during capture") \
    X(cudaErrorStreamCaptureMerge, "operation would result in a merge of separate capture sequences") \
    X(cudaErrorStreamCaptureUnmatched, "capture was not ended in the same stream as it began") \
    X(cudaErrorStreamCaptureUnjoined, "capturing stream has unjoined work") \
    X(cudaErrorStreamCaptureIsolation, "dependency created on uncaptured work in another stream") \
    X(cudaErrorStreamCaptureImplicit, "operation would make the legacy stream depend on a capturing blocking stream") \
    X(cudaErrorCapturedEvent, "operation not permitted on an event last recorded in a capturing stream") \
    X(cudaErrorStreamCaptureWrongThread, "attempt to terminate a thread-local capture sequence from another thread")
#define NAME(code, text) case code: return #code;
#define TEXT(code, text) case code: return text;
const char *cudaGetErrorName(cudaError_t error) { switch (error) { ERRORS(NAME) default: return "cudaErrorUnknown"; } }
const char *cudaGetErrorString(cudaError_t error) { switch (error) { ERRORS(TEXT) default: return "unknown error"; } }

// The generated stubs of calls that nobody has written end here.
int lane_missing(const char *name, int error) {
    fprintf(stderr, "The CUDA lane has no %s; add it in tests/cuda_lane.\n", name);
    return error;
}
