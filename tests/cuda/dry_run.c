/* A CUDA runtime in which device memory is host memory, copies copy, and kernels do nothing. */
#include <stdlib.h>
#include <string.h>
#include <driver_types.h>

long counts[3];
enum { LAUNCHES, WAITS, COPIES_TO_HOST };
static void *handle;

static int give(void **out, size_t size) { return posix_memalign(out, 512, size + 512) ? cudaErrorMemoryAllocation : 0; }

void **__cudaRegisterFatBinary() { return &handle; }
int __cudaLaunchKernel() { counts[LAUNCHES]++; return 0; }
int cudaLaunchKernel() { counts[LAUNCHES]++; return 0; }
int cudaLaunchKernelExC() { counts[LAUNCHES]++; return 0; }
int cudaStreamSynchronize() { counts[WAITS]++; return 0; }
int cudaDeviceSynchronize() { counts[WAITS]++; return 0; }
int cudaEventSynchronize() { counts[WAITS]++; return 0; }
int cudaMalloc(void **out, size_t size) { return give(out, size); }
int cudaMallocHost(void **out, size_t size) { return give(out, size); }
int cudaHostAlloc(void **out, size_t size) { return give(out, size); }
int cudaFree(void *block) { counts[WAITS]++; free(block); return 0; }
int cudaFreeHost(void *block) { free(block); return 0; }
int cudaMemcpyAsync(void *to, void *from, size_t size, int kind) {
    counts[COPIES_TO_HOST] += kind == cudaMemcpyDeviceToHost;
    memmove(to, from, size);
    return 0;
}
int cudaMemcpy(void *to, void *from, size_t size, int kind) {
    counts[WAITS] += kind != cudaMemcpyDeviceToDevice;
    return cudaMemcpyAsync(to, from, size, kind);
}
int cudaMemsetAsync(void *to, int value, size_t size) { memset(to, value, size); return 0; }
int cudaMemset(void *to, int value, size_t size) { return cudaMemsetAsync(to, value, size); }
int cudaGetDeviceCount(int *count) { *count = 1; return 0; }
int cudaGetDevice(int *device) { *device = 0; return 0; }
int cudaMemGetInfo(size_t *available, size_t *total) { *available = *total = 80ul << 30; return 0; }
int cudaRuntimeGetVersion(int *version) { *version = 13000; return 0; }
int cudaDriverGetVersion(int *version) { *version = 13000; return 0; }
int cudaStreamIsCapturing(void *stream, int *status) { *status = 0; return 0; }
int cudaStreamCreateWithFlags(void **stream) { *stream = &handle; return 0; }
int cudaLaunchHostFunc(void *stream, void (*function)(void *), void *data) { function(data); return 0; }
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks) { *blocks = 2; return 0; }
const char *cudaGetErrorString() { return "dry run"; }
const char *cudaGetErrorName() { return "dry run"; }
int cudaDeviceGetAttribute(int *value, int which) {
    *value = which == cudaDevAttrComputeCapabilityMajor ? 9 : which == cudaDevAttrComputeCapabilityMinor ? 0 : 1024;
    return 0;
}
int cudaFuncGetAttributes(struct cudaFuncAttributes *function) {
    *function = (struct cudaFuncAttributes){.maxThreadsPerBlock = 1024, .ptxVersion = 90, .binaryVersion = 90};
    return 0;
}
int cudaGetDeviceProperties(struct cudaDeviceProp *device) {
    *device = (struct cudaDeviceProp){
        .name = "dry run", .major = 9, .warpSize = 32, .multiProcessorCount = 132,
        .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048,
        .maxThreadsDim = {1024, 1024, 64}, .maxGridSize = {2147483647, 65535, 65535},
        .sharedMemPerBlock = 48 << 10, .sharedMemPerBlockOptin = 227 << 10, .totalGlobalMem = 80ul << 30};
    return 0;
}
