#include "masked_attention.h"

#include <cuda_runtime.h>

#include <initializer_list>

#include "masked_attention.cuh"

int mapsam_masked_attention(const void* queries, const void* keys, const void* values,
                            const float* mask, void* output, int batch_size, int head_count,
                            int query_count, int key_count, int double_softmax, void* stream) {
  using mapsam::Head;
  if (batch_size < 0 || head_count < 1 || query_count < 0 || key_count < 1) return cudaErrorInvalidValue;
  for (const void* pointer : {queries, keys, values, static_cast<const void*>(output)}) {
    if (reinterpret_cast<uintptr_t>(pointer) % alignof(Head)) return cudaErrorMisalignedAddress;
  }
  const mapsam::AttentionParams params{
      static_cast<const Head*>(queries), static_cast<const Head*>(keys),
      static_cast<const Head*>(values), mask, static_cast<Head*>(output),
      batch_size, head_count, query_count, key_count, double_softmax != 0};
  const int64_t block_count = mapsam::get_block_count(params);
  if (block_count == 0) return cudaSuccess;
  if (block_count > INT32_MAX) return cudaErrorInvalidValue;
  mapsam::masked_attention_kernel<<<static_cast<unsigned>(block_count),
                                    mapsam::kWarpsPerBlock * mapsam::kWarpSize, 0,
                                    static_cast<cudaStream_t>(stream)>>>(params);
  return cudaGetLastError();
}

const char* mapsam_error_text(int error_code) {
  return cudaGetErrorString(static_cast<cudaError_t>(error_code));
}
