// Device memory is address space that cannot be read or written, so it costs no RAM and a host access faults.
// Small writes are kept aside until the next kernel, and everything else reads as zeros.
#include "double.h"
#include <sys/mman.h>

#define SMALL (1 << 20)

typedef struct Block { char *start; size_t size; enum Place place; int device; struct Block *next; } Block;
typedef struct Write { const char *start; size_t size; char *bytes; struct Write *next; } Write;  // No bytes: zeros.
static Block *blocks;
static Write *writes;  // Oldest first.
static size_t used[MAX_DEVICES];

static Block **find(const void *address) {
    Block **link = &blocks;
    while (*link && (size_t)((const char *)address - (*link)->start) >= (*link)->size) link = &(*link)->next;
    return link;
}

enum Place place_of(const void *address) {
    LOCKED;
    Block *block = *find(address);
    return block ? block->place : PAGEABLE;
}

static void add_block(void *start, size_t size, enum Place place) {
    LOCKED;
    Block *block = malloc(sizeof *block);
    *block = (Block){start, size, place, current_device, blocks};
    blocks = block;
}

static cudaError_t allocate(void **out, size_t size, enum Place place) {
    TRY(touch(current_device));
    TRY(unsafe_during_capture());
    LOCKED;
    *out = NULL;
    if (!size) return cudaSuccess;
    if (place == DEVICE && used[current_device] + size > capacity()) return fail(cudaErrorMemoryAllocation);
    int access = place == DEVICE ? PROT_NONE : PROT_READ | PROT_WRITE;
    void *start = mmap(NULL, size, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) return fail(cudaErrorMemoryAllocation);
    if (place == DEVICE) used[current_device] += size;
    add_block(*out = start, size, place);
    return cudaSuccess;
}

static cudaError_t release(void *start, bool unmap) {
    TRY(touch(current_device));
    if (!start) return cudaSuccess;
    TRY(unsafe_during_capture());
    LOCKED;
    Block **link = find(start), *block = *link;
    if (!block || block->start != start) return fail(cudaErrorInvalidValue);
    if (block->place == DEVICE) {
        used[block->device] -= block->size;
        write_device(start, NULL, block->size);
    }
    if (unmap) munmap(start, block->size);
    *link = block->next;
    free(block);
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **out, size_t size) { return allocate(out, size, DEVICE); }
cudaError_t cudaHostAlloc(void **out, size_t size, unsigned flags) { return allocate(out, size, PINNED); }
cudaError_t cudaFreeHost(void *start) { return release(start, true); }
cudaError_t cudaHostUnregister(void *start) { return release(start, false); }

cudaError_t cudaFree(void *start) {
    if (start) count_wait("cudaFree");
    return release(start, true);
}

cudaError_t cudaHostRegister(void *start, size_t size, unsigned flags) {
    TRY(touch(current_device));
    add_block(start, size, PINNED);
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
    TRY(touch(current_device));
    *available = (*total = capacity()) - used[current_device];
    return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *out, const void *address) {
    LOCKED;
    Block *block = *find(address);
    *out = (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered, .device = cudaInvalidDeviceId};
    if (!block) return cudaSuccess;
    out->type = block->place == DEVICE ? cudaMemoryTypeDevice : cudaMemoryTypeHost;
    out->device = block->device;
    out->devicePointer = (void *)address;
    out->hostPointer = block->place == PINNED ? (void *)address : NULL;
    return cudaSuccess;
}

static void drop(Write **link) {
    Write *write = *link;
    *link = write->next;
    free(write->bytes);
    free(write);
}

void forget_contents(void) {
    LOCKED;
    while (writes) drop(&writes);
}

void write_device(void *to, const void *host_bytes, size_t size) {
    LOCKED;
    const char *start = to, *end = start + size;
    bool overlaps = false, kept = host_bytes && size <= SMALL;
    Write **link = &writes;
    while (*link) {
        const char *first = (*link)->start, *last = first + (*link)->size;
        if (start <= first && last <= end) { drop(link); continue; }
        overlaps |= first < end && start < last;
        link = &(*link)->next;
    }
    if (!kept && !overlaps) return;
    *link = malloc(sizeof **link);
    **link = (Write){start, size, kept ? memcpy(malloc(size), host_bytes, size) : NULL};
}

// Lays what is known of a range over `zeros`, if given, and says whether anything is.
static bool overlay(char *zeros, const char *start, size_t size) {
    LOCKED;
    bool known = false;
    for (Write *write = writes; write; write = write->next) {
        const char *first = write->start > start ? write->start : start;
        const char *last = write->start + write->size < start + size ? write->start + write->size : start + size;
        if (first >= last) continue;
        known = true;
        if (zeros && write->bytes) memcpy(zeros + (first - start), write->bytes + (first - write->start), last - first);
        else if (zeros) memset(zeros + (first - start), 0, last - first);
    }
    return known;
}

// A copy for the caller to free, or NULL for zeros.
void *known_bytes(const void *address, size_t size) {
    if (size > SMALL || !overlay(NULL, address, size)) return NULL;
    char *bytes = calloc(1, size);
    overlay(bytes, address, size);
    return bytes;
}

void copy_on_device(void *to, const void *from, size_t size) {
    void *bytes = known_bytes(from, size);
    write_device(to, bytes, size);
    free(bytes);
}

static cudaError_t copy(void *to, const void *from, size_t size, cudaStream_t stream, bool blocking) {
    enum Place target = place_of(to), source = place_of(from);
    bool runs;
    if (blocking) TRY(unsafe_during_capture());
    if (target == PAGEABLE || source == PAGEABLE) TRY(refuse_if_capturing(stream));
    TRY(enqueue(stream, target != DEVICE ? "copy to host" : source != DEVICE ? "copy to device" : "copy", &runs));
    if (!runs) return cudaSuccess;
    if (target == DEVICE && source == DEVICE) copy_on_device(to, from, size);
    else if (target == DEVICE) write_device(to, from, size);
    else if (source == DEVICE) overlay(memset(to, 0, size), from, size);
    else memmove(to, from, size);
    lane_counters[PAGEABLE_UPLOADS] += source == PAGEABLE;
    if (blocking || target == PAGEABLE) {
        count_wait(blocking ? "cudaMemcpy" : "copy to pageable memory");
        just_waited = true;
    }
    return cudaSuccess;
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
    return copy(to, from, size, NULL, true);
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind, cudaStream_t stream) {
    return copy(to, from, size, stream, false);
}

cudaError_t cudaMemcpyPeerAsync(void *to, int target, const void *from, int source, size_t size, cudaStream_t stream) {
    return copy(to, from, size, stream, false);
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t size, cudaStream_t stream) {
    bool runs;
    TRY(enqueue(stream, "memset", &runs));
    void *bytes = value && size <= SMALL ? memset(malloc(size), value, size) : NULL;
    if (runs) write_device(to, bytes, size);
    free(bytes);
    return cudaSuccess;
}

cudaError_t cudaMemset(void *to, int value, size_t size) { return cudaMemsetAsync(to, value, size, NULL); }
