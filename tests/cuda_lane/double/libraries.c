// cuBLAS and cuDNN. Their handles hold a stream, on which the generated stubs of their operations launch.
// The prototypes are loose, since cuBLAS's headers need a CUDA compiler's; arguments that go unused are left off.
#include "double.h"
#include <cudnn_graph.h>

#define CUBLAS_NOT_INITIALIZED 1
#define CUBLAS_EXECUTION_FAILED 13

typedef struct cudnnContext { cudaStream_t stream; } Handle;

int lane_launch_on(Handle *handle, const char *name, int error) { return launch(handle->stream, name) ? error : 0; }

// The real ones allocate, which is why a capture needs a warm-up on each thread that takes part.
static bool create(Handle **out) {
    *out = calloc(1, sizeof **out);
    return !touch(current_device) && !unsafe_during_capture();
}

int cublasCreate_v2(Handle **out) { return create(out) ? 0 : CUBLAS_NOT_INITIALIZED; }
int cublasSetStream_v2(Handle *handle, cudaStream_t stream) { handle->stream = stream; return 0; }
int cublasGetStream_v2(Handle *handle, cudaStream_t *stream) { *stream = handle->stream; return 0; }
int cublasGetMathMode(Handle *handle, int *mode) { return *mode = 0; }
int cublasGetPointerMode_v2(Handle *handle, int *mode) { return *mode = 0; }

static int placeholder(void **out) { *out = placeholder; return 0; }
int cublasLtCreate(void **out) { return placeholder(out); }
int cublasLtMatmulDescCreate(void **out) { return placeholder(out); }
int cublasLtMatrixLayoutCreate(void **out) { return placeholder(out); }
int cublasLtMatmulPreferenceCreate(void **out) { return placeholder(out); }

typedef struct { uint64_t algorithm[8]; size_t workspace; int status; float waves; int reserved[4]; } Heuristic;

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d, void *preference,
                                   int wanted, Heuristic *results, int *found) {
    *results = (Heuristic){0};
    *found = 1;
    return 0;
}

int cublasLtMatmul(void *handle, void *operation, void *alpha, void *a, void *a_layout, void *b, void *b_layout,
                   void *beta, void *c, void *c_layout, void *d, void *d_layout, void *algorithm, void *workspace,
                   size_t workspace_size, cudaStream_t stream) {
    return launch(stream, "cublasLtMatmul") ? CUBLAS_EXECUTION_FAILED : 0;
}

size_t cudnnGetVersion(void) { return CUDNN_VERSION; }
size_t cudnnGetCudartVersion(void) { return CUDART_VERSION; }
const char *cudnnGetErrorString(cudnnStatus_t status) { return cudaGetErrorString(cudaPeekAtLastError()); }
void cudnnGetLastErrorString(char *text, size_t size) { *text = 0; }
cudnnStatus_t cudnnCreate(Handle **out) { return create(out) ? 0 : CUDNN_STATUS_INTERNAL_ERROR; }
cudnnStatus_t cudnnSetStream(Handle *handle, cudaStream_t stream) { return cublasSetStream_v2(handle, stream); }
cudnnStatus_t cudnnGetStream(Handle *handle, cudaStream_t *stream) { return cublasGetStream_v2(handle, stream); }
int cudnnCreateTensorDescriptor(void **out) { return placeholder(out); }

cudnnStatus_t cudnnGetProperty(libraryPropertyType part, int *value) {
    *value = part == MAJOR_VERSION ? CUDNN_MAJOR : part == MINOR_VERSION ? CUDNN_MINOR : CUDNN_PATCHLEVEL;
    return 0;
}

int cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(Handle *handle, int mode, int operations, void *x, void *z,
                                                             void *y, void *scale, void *activation, size_t *size) {
    return *size = 0;
}

int cudnnGetBatchNormalizationBackwardExWorkspaceSize(Handle *handle, int mode, int operations, void *x, void *y, void *dy,
                                                      void *dz, void *dx, void *scale, void *activation, size_t *size) {
    return *size = 0;
}

int cudnnGetBatchNormalizationTrainingExReserveSpaceSize(Handle *handle, int mode, int operations, void *activation,
                                                         void *x, size_t *size) {
    return *size = 0;
}

// The graph API, for convolutions and attention. Every graph has one engine, with no knobs, notes or workspace.
cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type, cudnnBackendDescriptor_t *out) {
    lane_counters[PLANS] += type == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR;
    return placeholder((void **)out);
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t const descriptor, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t wanted, int64_t *found, void *values) {
    bool none = type == CUDNN_TYPE_NUMERICAL_NOTE || type == CUDNN_TYPE_BEHAVIOR_NOTE || type == CUDNN_TYPE_CHAR ||
                name == CUDNN_ATTR_ENGINE_KNOB_INFO || name == CUDNN_ATTR_ENGINECFG_KNOB_CHOICES;
    if (found) *found = !none;
    if (wanted && values && type == CUDNN_TYPE_INT64) *(int64_t *)values = name == CUDNN_ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT;
    if (wanted && values && type == CUDNN_TYPE_INT32) *(int32_t *)values = 0;
    return 0;
}
