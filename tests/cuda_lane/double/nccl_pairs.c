// Sends and receives between two ranks. They are launches that carry nothing.
#include "double.h"

int ncclSend(const void *from, size_t count, int type, int peer, void *comm, cudaStream_t stream) {
    return launch(stream, __func__) != cudaSuccess;
}

int ncclRecv(void *to, size_t count, int type, int peer, void *comm, cudaStream_t stream) {
    return launch(stream, __func__) != cudaSuccess;
}
