// CUDA's runtime API, through which torch's own kernels are launched.

#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <cstdio>
#include <cstring>
#include <mutex>
#include <string>
#include <unordered_map>

#include "emulator.h"

using namespace emulator;

namespace {

thread_local cudaError_t last_error = cudaSuccess;

cudaError_t fail(cudaError_t error) { return last_error = error; }

// Each library registers its kernels' names as it is loaded.
struct KernelNames {
    std::mutex mutex;
    std::unordered_map<const void*, const char*> by_function;
};

KernelNames& kernel_names() {
    static KernelNames* names = new KernelNames;
    return *names;
}

// A shape that a real card refuses is refused here too.
cudaError_t launch(const void* function, dim3 grid, dim3 block) {
    bool is_empty = !grid.x || !grid.y || !grid.z;
    bool is_too_large = grid.y > 65535 || grid.z > 65535 || block.x * block.y * block.z > 1024;
    if (is_empty || is_too_large) return fail(cudaErrorInvalidConfiguration);
    std::lock_guard<std::mutex> lock(kernel_names().mutex);
    const char* name = kernel_names().by_function[function];
    note("kernel", name ? name : "unnamed");
    return cudaSuccess;
}

// The compiler turns `kernel<<<grid, block>>>` into a push, a pop and a launch.
thread_local struct {
    dim3 grid, block;
    size_t shared_bytes;
    void* stream;
} pushed;

void note_copy(const void* to, const void* from, size_t bytes) {
    const char* names[] = {"pageable", "pinned", "device"};
    std::string source = names[(int)memory_at(from)];
    note("copy", (source + " to " + names[(int)memory_at(to)]).c_str(), bytes);
}

int succeed() { return 0; }

// The newest version of a driver function that this library has.
void* driver_function(const std::string& name) {
    Dl_info self;
    dladdr((void*)succeed, &self);
    void* library = dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD);
    for (const std::string& spelling : {name + "_v2", name}) {
        if (void* function = dlsym(library, spelling.c_str())) return function;
    }
    return (void*)succeed;
}

}  // namespace

extern "C" {

// ---------------------------------------------------------------------------------- launches

void** __cudaRegisterFatBinary(void*) {
    static void* module;
    return &module;
}

void __cudaRegisterFunction(void**, const char* function, char*, const char* name) {
    std::lock_guard<std::mutex> lock(kernel_names().mutex);
    kernel_names().by_function[function] = name;
}

int __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, void* stream) {
    pushed = {grid, block, shared_bytes, stream};
    return 0;
}

int __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, void** stream) {
    *grid = pushed.grid;
    *block = pushed.block;
    *shared_bytes = pushed.shared_bytes;
    *stream = pushed.stream;
    return 0;
}

int __cudaGetKernel(const void** kernel, const void* function) {
    *kernel = function;
    return 0;
}

int __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block) {
    return launch(kernel, grid, block);
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void**, size_t,
                             cudaStream_t) {
    return launch(kernel, grid, block);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel, void**) {
    return launch(kernel, config->gridDim, config->blockDim);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
    *attributes = {};
    attributes->maxThreadsPerBlock = 1024;
    attributes->numRegs = 32;
    attributes->ptxVersion = attributes->binaryVersion = 10 * card().major;
    attributes->maxDynamicSharedSizeBytes = card().shared_bytes_per_block;
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void*, int, size_t) {
    *blocks = 2;
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int,
                                                                   size_t, unsigned) {
    *blocks = 2;
    return cudaSuccess;
}

cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaGetLastError() {
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

// ----------------------------------------------------------------------------------- devices

cudaError_t cudaGetDeviceCount(int* count) {
    *count = visible_cards();
    return *count ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaGetDevice(int* device) {
    *device = current_device;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
    if (device >= visible_cards()) return fail(cudaErrorInvalidDevice);
    current_device = device;
    return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
    *version = CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) { return cudaDriverGetVersion(version); }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr number, int) {
    *value = attribute(number);
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
    cudaDeviceProp& to = *properties = {};
    snprintf(to.name, sizeof to.name, "%s", card().name);
    to.uuid.bytes[0] = to.pciBusID = 1;
    to.totalGlobalMem = card().memory_bytes;
    to.major = card().major;
    to.multiProcessorCount = card().multiprocessors;
    to.l2CacheSize = card().l2_bytes;
    to.warpSize = attribute(cudaDevAttrWarpSize);
    to.maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
    to.maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
    to.maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
    to.sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
    to.sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
    to.sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
    to.regsPerBlock = attribute(cudaDevAttrMaxRegistersPerBlock);
    to.regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerMultiprocessor);
    to.memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth);
    to.unifiedAddressing = attribute(cudaDevAttrUnifiedAddressing);
    for (int axis = 0; axis < 3; axis++) {
        to.maxThreadsDim[axis] = attribute(cudaDevAttrMaxBlockDimX + axis);
        to.maxGridSize[axis] = attribute(cudaDevAttrMaxGridDimX + axis);
    }
    return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can_access, int, int) {
    *can_access = 1;
    return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long flags,
                                             cudaDriverEntryPointQueryResult* result) {
    *function = driver_function(name);
    if (result) *result = cudaDriverEntryPointSuccess;
    return cudaSuccess;
}

// ------------------------------------------------------------------------------------ memory

cudaError_t cudaMalloc(void** address, size_t bytes) {
    if (!take(bytes)) return fail(cudaErrorMemoryAllocation);
    *address = map(bytes, Memory::device);
    return *address ? cudaSuccess : fail(cudaErrorMemoryAllocation);
}

cudaError_t cudaFree(void* address) {
    give_back(unmap(address));
    return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned) {
    note("pin", "allocate", bytes);
    *address = map(bytes, Memory::pinned);
    return *address ? cudaSuccess : fail(cudaErrorMemoryAllocation);
}

cudaError_t cudaMallocHost(void** address, size_t bytes) {
    return cudaHostAlloc(address, bytes, 0);
}

cudaError_t cudaFreeHost(void* address) {
    unmap(address);
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
    *free = free_bytes();
    *total = card().memory_bytes;
    return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
    attributes->type = (cudaMemoryType)memory_at(address);
    attributes->device = current_device;
    attributes->devicePointer = attributes->hostPointer = (void*)address;
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t) {
    note_copy(to, from, bytes);
    copy(to, from, bytes);
    return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
    note("sync", "copy");
    return cudaMemcpyAsync(to, from, bytes, kind, nullptr);
}

cudaError_t cudaMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch,
                              size_t width, size_t height, cudaMemcpyKind, cudaStream_t) {
    note_copy(to, from, width * height);
    for (size_t row = 0; row < height && is_small(width * height); row++) {
        copy((char*)to + row * to_pitch, (const char*)from + row * from_pitch, width);
    }
    return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* to, int byte, size_t bytes, cudaStream_t) {
    note("memset", "memset", bytes);
    fill(to, byte, bytes);
    return cudaSuccess;
}

cudaError_t cudaMemset(void* to, int byte, size_t bytes) {
    return cudaMemsetAsync(to, byte, bytes, nullptr);
}

// ------------------------------------------------------------------------ streams and events

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
    *least = 0;
    *greatest = -5;
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
    return (cudaError_t)create(stream);
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
    return (cudaError_t)create(stream);
}

cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) {
    *priority = 0;
    return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
    *status = cudaStreamCaptureStatusNone;
    return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return (cudaError_t)create(event); }

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
    return (cudaError_t)create(event);
}

// All work takes equally long, so an autotuner keeps its first candidate. The time is long, so
// that it does not repeat a candidate many times.
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) {
    *milliseconds = 50;
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t) {
    note("sync", "stream");
    return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t) {
    note("sync", "event");
    return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
    note("sync", "device");
    return cudaSuccess;
}

// The headers of CUDA 12 and 13 give this function other names and more arguments.
int capture_info(cudaStream_t, cudaStreamCaptureStatus* status) {
    return cudaStreamIsCapturing(nullptr, status);
}
int capture_info_13() __asm__("cudaStreamGetCaptureInfo") __attribute__((alias("capture_info")));
int capture_info_12() __asm__("cudaStreamGetCaptureInfo_v2") __attribute__((alias("capture_info")));

}  // extern "C"
