// CUDA's driver API, which Triton's kernels and the allocator's expandable segments use, and NVML.

#include <cuda.h>

#include <cstring>

#include "emulator.h"

using namespace emulator;

namespace {

const CUcontext THE_CONTEXT = (CUcontext)16;

}  // namespace

extern "C" {

// ---------------------------------------------------------------------- devices and contexts

CUresult cuDriverGetVersion(int* version) {
    *version = CUDA_VERSION;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
    *count = visible_cards();
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute number, CUdevice) {
    *value = attribute(number);
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
    *context = THE_CONTEXT;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
    *device = current_device;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return cuCtxGetCurrent(context); }

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* is_active) {
    *flags = 0;
    *is_active = 1;
    return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult, const char** text) {
    *text = "the emulated GPU refused a call";
    return CUDA_SUCCESS;
}

// NVIDIA's own libraries ask for the driver's private functions, and give up if there are none.
CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_SUPPORTED; }

// ---------------------------------------------------------------- kernels compiled at run time

CUresult cuModuleLoad(CUmodule* module, const char*) { return (CUresult)create(module); }

CUresult cuModuleLoadData(CUmodule* module, const void*) { return (CUresult)create(module); }

// A function's handle is its name.
CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char* name) {
    note("load", name);
    *function = (CUfunction)strdup(name);
    return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute number, CUfunction) {
    *value = 0;
    if (number == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) *value = 1024;
    if (number == CU_FUNC_ATTRIBUTE_NUM_REGS) *value = 32;
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned, unsigned grid_y, unsigned grid_z, unsigned,
                        unsigned, unsigned, unsigned shared_bytes, CUstream, void**, void**) {
    bool lacks_memory = shared_bytes > (unsigned)card().shared_bytes_per_block;
    if (grid_y > 65535 || grid_z > 65535 || lacks_memory) return CUDA_ERROR_INVALID_VALUE;
    note("kernel", (const char*)function);
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void**, void**) {
    return cuLaunchKernel(function, config->gridDimX, config->gridDimY, config->gridDimZ,
                          config->blockDimX, config->blockDimY, config->blockDimZ,
                          config->sharedMemBytes, config->hStream, nullptr, nullptr);
}

// Triton asks this of each argument, and so refuses a tensor that was left on the host.
CUresult cuPointerGetAttribute(void* value, CUpointer_attribute, CUdeviceptr address) {
    *(CUdeviceptr*)value = address;
    bool is_reachable = memory_at((void*)address) != Memory::pageable;
    return is_reachable ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

// ----------------------------------------------------------------------- expandable segments

CUresult cuMemGetAllocationGranularity(size_t* bytes, const CUmemAllocationProp*,
                                       CUmemAllocationGranularity_flags) {
    *bytes = 2 << 20;
    return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* address, size_t bytes, size_t, CUdeviceptr,
                             unsigned long long) {
    *address = (CUdeviceptr)map(bytes, Memory::device);
    return *address ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t) {
    unmap((void*)address);
    return CUDA_SUCCESS;
}

// An allocation's handle is its size.
CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t bytes,
                     const CUmemAllocationProp*, unsigned long long) {
    *handle = bytes;
    return take(bytes) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    give_back(handle);
    return CUDA_SUCCESS;
}

// -------------------------------------------------------------------------------------- NVML

int nvmlDeviceGetCount_v2(int* count) {
    *count = 1;
    return 0;
}

int nvmlDeviceGetComputeRunningProcesses(void*, unsigned* count, void*) {
    *count = 0;
    return 0;
}

int nvmlSystemGetCudaDriverVersion_v2(int* version) { return cuDriverGetVersion(version); }

}  // extern "C"
