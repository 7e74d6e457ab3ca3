// cuBLAS and cuBLASLt: each matmul is logged with its shape and its FLOPs.

#include <library_types.h>

#include <cstdio>

#include "emulator.h"

using namespace emulator;

namespace {

// A matrix in column-major order, as cuBLAS describes it.
struct Matrix {
    int type;
    long rows, columns;
    long stride;  // From one column to the next, in items.
    int batch = 1;
};

const int BATCH_COUNT_ATTRIBUTE = 5;  // CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT

const char* name_of(int type) {
    switch (type) {
        case CUDA_R_32F: return "fp32";
        case CUDA_R_16BF: return "bf16";
        case CUDA_R_16F: return "fp16";
        case CUDA_R_8F_E4M3:
        case CUDA_R_8F_E5M2: return "fp8";
        default: return "other";
    }
}

// The fast kernels load 16 bytes at a time, so each column must start at a multiple of that.
bool is_aligned(int type, long stride) {
    bool is_fp8 = type == CUDA_R_8F_E4M3 || type == CUDA_R_8F_E5M2;
    int item_bytes = type == CUDA_R_32F ? 4 : is_fp8 ? 1 : 2;
    return stride * item_bytes % 16 == 0;
}

int multiply(long batch, long m, long n, long k, int input_type, long a_stride, long b_stride,
             int output_type, long output_stride) {
    bool are_aligned = is_aligned(input_type, a_stride) && is_aligned(input_type, b_stride) &&
                       is_aligned(output_type, output_stride);
    char name[128];
    snprintf(name, sizeof name, "%ldx%ldx%ldx%ld %s to %s%s", batch, m, n, k, name_of(input_type),
             name_of(output_type), are_aligned ? "" : " unaligned");
    note("matmul", name, 2ull * batch * m * n * k);
    return 0;
}

}  // namespace

extern "C" {

int cublasCreate_v2(void** handle) { return create(handle); }

int cublasSgemm_v2(void*, int, int, int m, int n, int k, void*, void*, int a_stride, void*,
                   int b_stride, void*, void*, int c_stride) {
    return multiply(1, m, n, k, CUDA_R_32F, a_stride, b_stride, CUDA_R_32F, c_stride);
}

int cublasSgemmStridedBatched(void*, int, int, int m, int n, int k, void*, void*, int a_stride,
                              long, void*, int b_stride, long, void*, void*, int c_stride, long,
                              int batch) {
    return multiply(batch, m, n, k, CUDA_R_32F, a_stride, b_stride, CUDA_R_32F, c_stride);
}

int cublasGemmEx(void*, int, int, int m, int n, int k, void*, void*, int a_type, int a_stride,
                 void*, int, int b_stride, void*, void*, int c_type, int c_stride) {
    return multiply(1, m, n, k, a_type, a_stride, b_stride, c_type, c_stride);
}

int cublasGemmStridedBatchedEx(void*, int, int, int m, int n, int k, void*, void*, int a_type,
                               int a_stride, long, void*, int, int b_stride, long, void*, void*,
                               int c_type, int c_stride, long, int batch) {
    return multiply(batch, m, n, k, a_type, a_stride, b_stride, c_type, c_stride);
}

int cublasLtCreate(void** handle) { return create(handle); }

int cublasLtMatmulDescCreate(void** description) { return create(description); }

int cublasLtMatmulPreferenceCreate(void** preference) { return create(preference); }

int cublasLtMatrixLayoutCreate(Matrix** matrix, int type, long rows, long columns, long stride) {
    *matrix = new Matrix{type, rows, columns, stride};
    return 0;
}

int cublasLtMatrixLayoutSetAttribute(Matrix* matrix, int attribute, const int* value, size_t) {
    if (attribute == BATCH_COUNT_ATTRIBUTE) matrix->batch = *value;
    return 0;
}

int cublasLtMatrixLayoutDestroy(Matrix* matrix) {
    delete matrix;
    return 0;
}

int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*,
                                   int* algorithms_found) {
    *algorithms_found = 1;
    return 0;
}

int cublasLtMatmul(void*, void*, void*, void*, Matrix* a, void*, Matrix* b, void*, void*, void*,
                   void*, Matrix* output) {
    long k = a->rows * a->columns / output->rows;  // This holds whether or not `a` is transposed.
    return multiply(output->batch, output->rows, output->columns, k, a->type, a->stride, b->stride,
                    output->type, output->stride);
}

}  // extern "C"
