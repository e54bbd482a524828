// What the files of the double share.
#pragma once
#define _GNU_SOURCE
#include <cuda_runtime_api.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define MAX_DEVICES 16
#define MAX_BRANCHES 32  // Streams in one capture.

// Returns early with the error of a call, which `fail` has already noted.
#define TRY(call) do { cudaError_t error_ = (call); if (error_) return error_; } while (0)
// Holds the one (recursive) lock to the end of the enclosing block.
#define LOCKED __attribute__((cleanup(unlock), unused)) int held_ = lock()
int lock(void);
void unlock(int *);

// In the order of the fields of `Counts` in observing.py.
enum { LAUNCHES, REPLAYS, CAPTURES, CAPTURED, COLLECTIVES, WAITS, EVENT_WAITS, PAGEABLE_UPLOADS, MODULES, PLANS, COUNTERS };
extern _Atomic uint64_t lane_counters[COUNTERS];
// Tells a Python trace. Call it without the lock, since it takes the GIL.
void observe(const char *kind, const char *name);

// devices.c
extern __thread int current_device;
cudaError_t fail(cudaError_t error);
cudaError_t touch(int device);
bool has_context(int device);
int device_count(void);
size_t capacity(void);

// memory.c
enum Place { PAGEABLE, PINNED, DEVICE };
enum Place place_of(const void *address);
void copy_on_device(void *to, const void *from, size_t size);
void *known_bytes(const void *address, size_t size);
void write_device(void *to, const void *host_bytes, size_t size);
void forget_contents(void);

// streams.c
cudaError_t enqueue(cudaStream_t stream, const char *name, bool *runs);
cudaError_t launch(cudaStream_t stream, const char *name);
cudaError_t refuse_if_capturing(cudaStream_t stream);
cudaError_t unsafe_during_capture(void);
void count_wait(const char *name);
extern __thread bool just_waited;
