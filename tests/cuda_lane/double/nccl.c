// Collectives act as if every rank held this rank's data, except that broadcasts from rank 0 really arrive.
// Rank 0 appends those to a journal in memory and never waits, so it can run with no other rank in existence.
#include "double.h"
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>
// nccl.h includes these for C++ users, and they need headers that no wheel has.
#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
#define __CUDA_FP8_H__
#include <nccl.h>

#define PATIENCE_SECONDS 300

struct ncclComm { int rank, size, journal; };

// A digest of the collectives so far. Ranks that differ in it would hang or mix up their data on real NCCL.
_Atomic uint64_t lane_collective_digest;

static size_t bytes_of(size_t count, ncclDataType_t type) {
    switch (type) {
        case ncclInt64: case ncclUint64: case ncclFloat64: return 8 * count;
        case ncclInt32: case ncclUint32: case ncclFloat32: return 4 * count;
        case ncclFloat16: case ncclBfloat16: return 2 * count;
        default: return count;
    }
}

// Queues a collective that leaves `copies` times the `count` elements of `from` in `to`.
static ncclResult_t collective(const char *name, const void *from, void *to, size_t count, ncclDataType_t type,
                               int copies, cudaStream_t stream) {
    bool runs;
    size_t size = bytes_of(count, type);
    if (enqueue(stream, name, &runs)) return ncclUnhandledCudaError;
    uint64_t digest = (lane_collective_digest * 1000003 + count) * 31 + type;
    for (const char *letter = name; *letter; letter++) digest = digest * 31 + *letter;
    lane_collective_digest = digest;
    lane_counters[COLLECTIVES] += runs;
    for (int i = 0; runs && from && to && i < copies; i++) copy_on_device((char *)to + i * size, from, size);
    return ncclSuccess;
}

static ncclResult_t reduction(const char *name, const void *from, void *to, size_t count, ncclDataType_t type,
                              ncclRedOp_t operation, ncclComm_t comm, cudaStream_t stream) {
    ncclResult_t result = collective(name, from, to, count, type, 1, stream);
    void *values = !result && operation == ncclSum ? known_bytes(to, bytes_of(count, type)) : NULL;
    if (!values) return result;
    for (size_t i = 0; i < count; i++) {
        if (type == ncclInt64) ((int64_t *)values)[i] *= comm->size;
        if (type == ncclInt32) ((int32_t *)values)[i] *= comm->size;
        if (type == ncclFloat64) ((double *)values)[i] *= comm->size;
        if (type == ncclFloat32) ((float *)values)[i] *= comm->size;
    }
    write_device(to, values, bytes_of(count, type));
    free(values);
    return result;
}

ncclResult_t ncclAllReduce(const void *from, void *to, size_t count, ncclDataType_t type, ncclRedOp_t operation,
                           ncclComm_t comm, cudaStream_t stream) {
    return reduction(__func__, from, to, count, type, operation, comm, stream);
}

ncclResult_t ncclReduce(const void *from, void *to, size_t count, ncclDataType_t type, ncclRedOp_t operation, int root,
                        ncclComm_t comm, cudaStream_t stream) {
    return reduction(__func__, from, comm->rank == root ? to : NULL, count, type, operation, comm, stream);
}

ncclResult_t ncclReduceScatter(const void *from, void *to, size_t count, ncclDataType_t type, ncclRedOp_t operation,
                               ncclComm_t comm, cudaStream_t stream) {
    return reduction(__func__, (const char *)from + comm->rank * bytes_of(count, type), to, count, type, operation, comm, stream);
}

ncclResult_t ncclAllGather(const void *from, void *to, size_t count, ncclDataType_t type, ncclComm_t comm, cudaStream_t stream) {
    return collective(__func__, from, to, count, type, comm->size, stream);
}

static bool receive(ncclComm_t comm, void *bytes, size_t size) {
    for (int naps = 0; size && naps < PATIENCE_SECONDS * 200;) {
        ssize_t got = read(comm->journal, bytes, size);
        if (got > 0) bytes = (char *)bytes + got, size -= got;
        else usleep(5000), naps++;
    }
    return !size;
}

static ncclResult_t share_first_ranks(void *buffer, size_t size, ncclComm_t comm) {
    struct { size_t size, known; } header = {size};
    void *bytes = NULL;
    bool fine;
    if (comm->rank == 0) {
        header.known = (bytes = known_bytes(buffer, size)) ? size : 0;
        fine = write(comm->journal, &header, sizeof header) > 0 && write(comm->journal, bytes, header.known) >= 0;
    } else {
        fine = receive(comm, &header, sizeof header) && header.size == size;
        if (fine && header.known) fine = receive(comm, bytes = malloc(size), size);
        write_device(buffer, bytes, size);
    }
    free(bytes);
    return fine ? ncclSuccess : ncclInvalidUsage;
}

ncclResult_t ncclBroadcast(const void *from, void *to, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                           cudaStream_t stream) {
    ncclResult_t result = collective(__func__, from, to, count, type, 1, stream);
    return result || root ? result : share_first_ranks(to, bytes_of(count, type), comm);
}

ncclResult_t ncclBcast(void *buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t stream) {
    return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

// The id is the path by which the other ranks open the journal.
ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    snprintf(id->internal, sizeof id->internal, "/proc/%d/fd/%d", getpid(), memfd_create("broadcasts", MFD_CLOEXEC));
    return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t *out, int size, ncclUniqueId id, int rank) {
    *out = malloc(sizeof **out);
    **out = (struct ncclComm){rank, size, open(id.internal, (rank ? O_RDONLY : O_WRONLY) | O_CLOEXEC)};
    if ((*out)->journal < 0) return ncclSystemError;
    return touch(current_device) || unsafe_during_capture() ? ncclUnhandledCudaError : ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *out, int size, ncclUniqueId id, int rank, ncclConfig_t *config) {
    return ncclCommInitRank(out, size, id, rank);
}

// A rank cannot learn who shares its colour, so this serves only groups of every rank.
ncclResult_t ncclCommSplit(ncclComm_t comm, int colour, int key, ncclComm_t *out, ncclConfig_t *config) {
    *out = colour == NCCL_SPLIT_NOCOLOR ? NULL : comm;
    return ncclSuccess;
}

ncclResult_t ncclGetVersion(int *version) { *version = NCCL_VERSION_CODE; return ncclSuccess; }
ncclResult_t ncclCommCount(const ncclComm_t comm, int *size) { *size = comm->size; return ncclSuccess; }
ncclResult_t ncclCommUserRank(const ncclComm_t comm, int *rank) { *rank = comm->rank; return ncclSuccess; }
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *error) { return *error = ncclSuccess; }
ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t *out, void *scalar, ncclDataType_t type, ncclScalarResidence_t residence,
                                      ncclComm_t comm) { *out = ncclAvg; return ncclSuccess; }
const char *ncclGetErrorString(ncclResult_t result) {
    return result == ncclInvalidUsage ? "rank 0 made no broadcast of this size" : cudaGetErrorString(cudaPeekAtLastError());
}
const char *ncclGetLastError(ncclComm_t comm) { return ""; }
