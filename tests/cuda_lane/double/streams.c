// Streams, events and graph capture. Work is complete as soon as it is queued.
#include "double.h"

// How much of each branch's captured work comes before a point: a vector clock, which shows an unjoined branch.
typedef struct { uint64_t work[MAX_BRANCHES]; } Clock;

// Never freed, since events may outlive it.
typedef struct CUgraph_st {
    unsigned long long id;
    enum cudaStreamCaptureMode mode;
    pthread_t thread;
    bool open, invalidated;
    size_t nodes, branch_count;
    cudaStream_t branches[MAX_BRANCHES];  // The first is where the capture began.
    struct CUgraph_st *next_open;
} Capture;

struct CUstream_st { int device, priority, branch; Capture *capture; Clock clock; };
struct CUevent_st { int device; bool recorded, timed; uint64_t launches; Capture *capture; Clock clock; };
struct CUgraphExec_st { int device; };

static Capture *open_captures;
static __thread enum cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;
__thread bool just_waited;  // torch follows a blocking copy with a synchronisation, and the two are one wait.

static bool is_default(cudaStream_t stream) { return (uintptr_t)stream <= (uintptr_t)cudaStreamPerThread; }
static int device_of(cudaStream_t stream) { return is_default(stream) ? current_device : stream->device; }
static Capture *capture_of(cudaStream_t stream) { return is_default(stream) ? NULL : stream->capture; }

static cudaError_t spoil(Capture *capture, cudaError_t error) {
    capture->invalidated = true;
    return fail(error);
}

// The capture that bars this thread from unsafe calls, by the rules of cudaThreadExchangeStreamCaptureMode.
static Capture *barring_capture(void) {
    if (thread_mode == cudaStreamCaptureModeRelaxed) return NULL;
    for (Capture *capture = open_captures; capture; capture = capture->next_open) {
        bool own = pthread_equal(capture->thread, pthread_self()) && capture->mode != cudaStreamCaptureModeRelaxed;
        if (own || (capture->mode == cudaStreamCaptureModeGlobal && thread_mode == capture->mode)) return capture;
    }
    return NULL;
}

cudaError_t unsafe_during_capture(void) {
    LOCKED;
    Capture *capture = barring_capture();
    return capture ? spoil(capture, cudaErrorStreamCaptureUnsupported) : cudaSuccess;
}

cudaError_t refuse_if_capturing(cudaStream_t stream) {
    LOCKED;
    return capture_of(stream) ? spoil(stream->capture, cudaErrorStreamCaptureUnsupported) : cudaSuccess;
}

void count_wait(const char *name) {
    lane_counters[WAITS]++;
    observe("wait", name);
}

static cudaError_t capture_or_run(cudaStream_t stream, bool *runs) {
    LOCKED;
    Capture *capture = capture_of(stream), *barring = is_default(stream) ? barring_capture() : NULL;
    // Beside torch's non-blocking streams CUDA would run this at once and leave it out of the graph, silently.
    if (barring) return spoil(barring, cudaErrorStreamCaptureImplicit);
    if ((*runs = !capture)) return cudaSuccess;
    if (capture->invalidated) return fail(cudaErrorStreamCaptureInvalidated);
    capture->nodes++;
    stream->clock.work[stream->branch]++;
    return cudaSuccess;
}

cudaError_t enqueue(cudaStream_t stream, const char *name, bool *runs) {
    TRY(touch(device_of(stream)));
    TRY(capture_or_run(stream, runs));
    just_waited = false;
    lane_counters[*runs ? LAUNCHES : CAPTURED]++;
    observe(*runs ? "launch" : "captured", name);
    return cudaSuccess;
}

// Work that may write anywhere on the device.
cudaError_t launch(cudaStream_t stream, const char *name) {
    bool runs;
    if (device_of(stream) != current_device) return fail(cudaErrorInvalidResourceHandle);
    TRY(enqueue(stream, name, &runs));
    if (runs) forget_contents();
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *out, unsigned flags, int priority) {
    TRY(touch(current_device));
    *out = malloc(sizeof **out);
    **out = (struct CUstream_st){.device = current_device, .priority = priority};
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *out, unsigned flags) { return cudaStreamCreateWithPriority(out, flags, 0); }
cudaError_t cudaStreamCreate(cudaStream_t *out) { return cudaStreamCreateWithPriority(out, 0, 0); }
cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { *least = 0, *greatest = -5; return cudaSuccess; }

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int *priority) {
    *priority = is_default(stream) ? 0 : stream->priority;
    return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
    TRY(touch(device_of(stream)));
    TRY(refuse_if_capturing(stream));
    return unsafe_during_capture();
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    TRY(cudaStreamQuery(stream));
    if (!just_waited) count_wait("cudaStreamSynchronize");
    just_waited = false;
    return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize(void) {
    TRY(touch(current_device));
    count_wait("cudaDeviceSynchronize");
    LOCKED;
    for (Capture *capture = open_captures; capture; capture = capture->next_open)
        if (capture->branches[0]->device == current_device) return spoil(capture, cudaErrorStreamCaptureUnsupported);
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *out, unsigned flags) {
    TRY(touch(current_device));
    *out = malloc(sizeof **out);
    **out = (struct CUevent_st){.device = current_device, .timed = !(flags & cudaEventDisableTiming)};
    return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t *out) { return cudaEventCreateWithFlags(out, 0); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { free(event); return cudaSuccess; }

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
    if (event->device != device_of(stream)) return fail(cudaErrorInvalidResourceHandle);
    LOCKED;
    event->recorded = true;
    event->launches = lane_counters[LAUNCHES];
    event->capture = flags & cudaEventRecordExternal ? NULL : capture_of(stream);
    if (event->capture) event->clock = stream->clock;
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) { return cudaEventRecordWithFlags(event, stream, 0); }

cudaError_t cudaEventQuery(cudaEvent_t event) {
    LOCKED;
    if (event->capture) return event->capture->open ? spoil(event->capture, cudaErrorCapturedEvent) : fail(cudaErrorInvalidValue);
    return unsafe_during_capture();
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    TRY(cudaEventQuery(event));
    lane_counters[EVENT_WAITS]++;
    observe("event_wait", "cudaEventSynchronize");
    return cudaSuccess;
}

// A millisecond a launch: autotuning then repeats little, and always chooses alike.
cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
    if (!(start->recorded && start->timed && end->recorded && end->timed)) return fail(cudaErrorInvalidResourceHandle);
    *milliseconds = (int64_t)(end->launches - start->launches) + 0.001f;
    return cudaSuccess;
}

static void join(Capture *capture, cudaStream_t stream) {
    stream->capture = capture;
    stream->clock = (Clock){0};
    capture->branches[stream->branch = capture->branch_count++] = stream;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
    TRY(touch(device_of(stream)));
    LOCKED;
    Capture *ours = capture_of(stream), *theirs = event->capture;
    if (!event->recorded || flags & cudaEventWaitExternal) return cudaSuccess;
    if (!theirs) return ours ? spoil(ours, cudaErrorStreamCaptureIsolation) : cudaSuccess;
    if (!theirs->open) return fail(cudaErrorInvalidValue);
    if (is_default(stream)) return spoil(theirs, cudaErrorStreamCaptureImplicit);
    if (ours && ours != theirs) return spoil(ours, cudaErrorStreamCaptureMerge);
    if (!ours && theirs->branch_count == MAX_BRANCHES) return spoil(theirs, cudaErrorNotSupported);
    if (!ours) join(theirs, stream);
    for (int i = 0; i < MAX_BRANCHES; i++)
        if (event->clock.work[i] > stream->clock.work[i]) stream->clock.work[i] = event->clock.work[i];
    return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) {
    enum cudaStreamCaptureMode before = thread_mode;
    thread_mode = *mode;
    *mode = before;
    return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
    static unsigned long long last_id;
    LOCKED;
    if (is_default(stream)) return fail(cudaErrorStreamCaptureUnsupported);
    if (stream->capture) return fail(cudaErrorIllegalState);
    Capture *capture = malloc(sizeof *capture);
    *capture = (Capture){.id = ++last_id, .mode = mode, .thread = pthread_self(), .open = true, .next_open = open_captures};
    join(open_captures = capture, stream);
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    LOCKED;
    Capture *capture = capture_of(stream), **link = &open_captures;
    *graph = NULL;
    if (!capture) return fail(cudaErrorIllegalState);
    if (stream->branch) return spoil(capture, cudaErrorStreamCaptureUnmatched);
    if (capture->mode != cudaStreamCaptureModeRelaxed && !pthread_equal(capture->thread, pthread_self()))
        return spoil(capture, cudaErrorStreamCaptureWrongThread);
    bool joined = true;
    for (size_t i = 0; i < capture->branch_count; i++) {
        joined &= stream->clock.work[i] == capture->branches[i]->clock.work[i];
        capture->branches[i]->capture = NULL;
    }
    while (*link != capture) link = &(*link)->next_open;
    *link = capture->next_open;
    capture->open = false;
    if (capture->invalidated) return fail(cudaErrorStreamCaptureInvalidated);
    if (!joined) return fail(cudaErrorStreamCaptureUnjoined);
    lane_counters[CAPTURES]++;
    *graph = capture;
    return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *graph, const cudaGraphNode_t **dependencies,
                                     const cudaGraphEdgeData **edges, size_t *dependency_count) {
    TRY(touch(device_of(stream)));
    LOCKED;
    Capture *capture = capture_of(stream);
    *status = !capture ? cudaStreamCaptureStatusNone
            : capture->invalidated ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
    if (capture && id) *id = capture->id;
    if (graph) *graph = capture;
    if (dependencies) *dependencies = NULL;
    if (edges) *edges = NULL;
    if (dependency_count) *dependency_count = 0;
    return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    return cudaStreamGetCaptureInfo(stream, status, NULL, NULL, NULL, NULL, NULL);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) {
    *count = graph->nodes;
    return nodes ? fail(cudaErrorNotSupported) : cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *out, cudaGraph_t graph, unsigned long long flags) {
    *out = malloc(sizeof **out);
    (*out)->device = graph->branches[0]->device;
    return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) { free(executable); return cudaSuccess; }

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
    if (executable->device != device_of(stream)) return fail(cudaErrorInvalidValue);
    TRY(refuse_if_capturing(stream));
    TRY(launch(stream, "graph replay"));
    lane_counters[REPLAYS]++;
    return cudaSuccess;
}
