// Masked cross-attention for a few queries over many keys: FP16 inputs, FP32 accumulation.
//
// One warp computes one query of one head, and its lanes stride over the keys. Adjacent warps
// compute the same head, so they read the same keys through the cache. A score costs 16 multiply-adds,
// so computing it in both passes is cheaper than storing it, and leaves the key count unlimited.
#pragma once

#include <cuda_fp16.h>
#include <float.h>
#include <stdint.h>

namespace mapsam {

constexpr int kHeadSize = 16;
constexpr float kScale = 0.25f;  // 1 / sqrt(kHeadSize)
constexpr int kWarpSize = 32;
constexpr int kWarpsPerBlock = 4;
constexpr unsigned kFullWarpMask = 0xffffffffu;

// One head of one token.
struct alignas(16) Head {
  __half2 pairs[kHeadSize / 2];
};

struct AttentionParams {
  const Head* queries;
  const Head* keys;
  const Head* values;
  const float* mask;
  Head* output;
  int batch_size, head_count, query_count, key_count;
  bool double_softmax;
};

inline int64_t get_block_count(const AttentionParams& params) {
  const int64_t warp_count = int64_t{params.batch_size} * params.head_count * params.query_count;
  return (warp_count + kWarpsPerBlock - 1) / kWarpsPerBlock;
}

__device__ inline void load_head(const Head* source, float (&target)[kHeadSize]) {
  // Two 16-byte loads; copying the pairs one by one would take eight.
  const uint4* vectors = reinterpret_cast<const uint4*>(source);
  const uint4 low_half = vectors[0], high_half = vectors[1];
  const unsigned words[] = {low_half.x,  low_half.y,  low_half.z,  low_half.w,
                            high_half.x, high_half.y, high_half.z, high_half.w};
#pragma unroll
  for (int i = 0; i < kHeadSize / 2; ++i) {
    target[2 * i] = __half2float(__ushort_as_half(words[i] & 0xffffu));
    target[2 * i + 1] = __half2float(__ushort_as_half(words[i] >> 16));
  }
}

__device__ inline float compute_score(const float (&query)[kHeadSize], const Head* key) {
  float key_values[kHeadSize];
  load_head(key, key_values);
  float sum = 0.0f;
#pragma unroll
  for (int i = 0; i < kHeadSize; ++i) sum += query[i] * key_values[i];
  return sum * kScale;
}

__device__ inline float warp_reduce_sum(float value) {
#pragma unroll
  for (int offset = kWarpSize / 2; offset; offset /= 2) value += __shfl_xor_sync(kFullWarpMask, value, offset);
  return value;
}

__device__ inline float warp_reduce_max(float value) {
#pragma unroll
  for (int offset = kWarpSize / 2; offset; offset /= 2) {
    value = fmaxf(value, __shfl_xor_sync(kFullWarpMask, value, offset));
  }
  return value;
}

__global__ void masked_attention_kernel(const AttentionParams params) {
  const int lane = threadIdx.x % kWarpSize;
  const int64_t warp = int64_t{blockIdx.x} * kWarpsPerBlock + threadIdx.x / kWarpSize;
  const int64_t tile = warp / params.query_count / params.head_count;
  if (tile >= params.batch_size) return;
  const int64_t head_count = params.head_count, head = warp / params.query_count % head_count;
  const int64_t row = (tile * params.query_count + warp % params.query_count) * head_count + head;
  const Head* keys = params.keys + tile * params.key_count * head_count + head;
  const Head* values = params.values + tile * params.key_count * head_count + head;
  const float* mask = params.mask + tile * params.key_count;

  float query[kHeadSize];
  load_head(params.queries + row, query);

  // First pass: the statistics of the softmax over all keys, or over the foreground alone.
  float lane_max = -FLT_MAX, exp_sum = 0.0f, foreground_count = 0.0f;
#pragma unroll 4
  for (int key_index = lane; key_index < params.key_count; key_index += kWarpSize) {
    const bool is_foreground = mask[key_index] > 0.0f;
    foreground_count += is_foreground;
    if (is_foreground || params.double_softmax) {
      const float score = compute_score(query, keys + key_index * head_count);
      const float new_max = fmaxf(lane_max, score);
      exp_sum = exp_sum * __expf(lane_max - new_max) + __expf(score - new_max);
      lane_max = new_max;
    }
  }
  const bool is_empty = warp_reduce_sum(foreground_count) == 0.0f;
  const float max_score = warp_reduce_max(lane_max);
  const float inner_scale = 1.0f / fmaxf(1.0f, warp_reduce_sum(exp_sum * __expf(lane_max - max_score)));

  // Second pass. The outer softmax has inputs in [0, 1], so it needs no max subtraction.
  float weight_sum = 0.0f, accumulator[kHeadSize] = {};
#pragma unroll 4
  for (int key_index = lane; key_index < params.key_count; key_index += kWarpSize) {
    if (!is_empty && !(mask[key_index] > 0.0f)) continue;
    float weight = 1.0f;
    if (!is_empty) {
      weight = __expf(fminf(0.0f, compute_score(query, keys + key_index * head_count) - max_score));
      if (params.double_softmax) weight = __expf(weight * inner_scale);
    }
    float value[kHeadSize];
    load_head(values + key_index * head_count, value);
    weight_sum += weight;
#pragma unroll
    for (int i = 0; i < kHeadSize; ++i) accumulator[i] += weight * value[i];
  }

  const float scale = 1.0f / warp_reduce_sum(weight_sum);
#pragma unroll
  for (int i = 0; i < kHeadSize / 2; ++i) {
    const float even_sum = warp_reduce_sum(accumulator[2 * i]);
    const float odd_sum = warp_reduce_sum(accumulator[2 * i + 1]);
    if (lane == i) params.output[row].pairs[i] = __floats2half2_rn(even_sum * scale, odd_sum * scale);
  }
}

}  // namespace mapsam
