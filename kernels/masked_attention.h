// The C interface of the masked cross-attention kernel.
#pragma once

#ifdef _WIN32
#define MAPSAM_API __declspec(dllexport)
#else
#define MAPSAM_API __attribute__((visibility("default")))
#endif

#ifdef __cplusplus
extern "C" {
#endif

// Attention of each query over the keys whose mask logit is above 0; with none, the mean value.
//
// All pointers are to contiguous device memory, aligned to 16 bytes:
//   queries, output  FP16 (batch_size, query_count, head_count * 16)
//   keys, values     FP16 (batch_size, key_count, head_count * 16)
//   mask             FP32 (batch_size, key_count)
// With `double_softmax`, the scores pass through a softmax over all keys before they are masked,
// as in the MapSAM authors' code; without it, this is the paper's formula.
// Launches on `stream`, a cudaStream_t, and returns 0 or a CUDA error code.
MAPSAM_API int mapsam_masked_attention(const void* queries, const void* keys, const void* values,
                                       const float* mask, void* output, int batch_size, int head_count,
                                       int query_count, int key_count, int double_softmax,
                                       void* stream);

// Returns the message for a CUDA error code. The symbol name is part of the ABI.
MAPSAM_API const char* mapsam_error_text(int error_code);

#ifdef __cplusplus
}
#endif
