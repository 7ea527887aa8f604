// Runs the kernel's own source on the host: each lane of a warp is a coroutine, and yields to the
// other lanes at each shuffle.
#include <cuda_fp16.h>
#include <ucontext.h>
#include <vector_types.h>

#include <cmath>
#include <vector>

static uint3 threadIdx, blockIdx;
static ucontext_t scheduler, lanes[32];
static float shuffle_buffers[2][32];
static int shuffle_counts[32];

static float __shfl_xor_sync(unsigned, float value, int offset) {
  const int lane = threadIdx.x % 32, buffer_index = shuffle_counts[lane]++ % 2;
  shuffle_buffers[buffer_index][lane] = value;
  swapcontext(&lanes[lane], &scheduler);
  return shuffle_buffers[buffer_index][lane ^ offset];
}

#define __expf expf
#include "masked_attention.cuh"

static mapsam::AttentionParams params;
static int finished_lane_count;

static void run_lane() {
  mapsam::masked_attention_kernel(params);
  ++finished_lane_count;
}

// Returns 1 if the lanes of a warp diverge at a shuffle, which would hang a GPU.
extern "C" int run_on_host(mapsam::Head* queries, mapsam::Head* keys, mapsam::Head* values,
                           float* mask, mapsam::Head* output, int batch_size, int head_count, int query_count,
                           int key_count, int double_softmax) {
  params = {queries, keys, values, mask, output, batch_size, head_count, query_count, key_count, double_softmax != 0};
  constexpr size_t kStackSize = 1 << 16;
  std::vector<char> stacks(32 * kStackSize);
  for (blockIdx.x = 0; blockIdx.x < mapsam::get_block_count(params); ++blockIdx.x) {
    for (int warp = 0; warp < mapsam::kWarpsPerBlock; ++warp) {
      for (int lane = 0; lane < 32; ++lane) {
        getcontext(&lanes[lane]);
        lanes[lane].uc_stack = {&stacks[lane * kStackSize], 0, kStackSize};
        lanes[lane].uc_link = &scheduler;
        makecontext(&lanes[lane], run_lane, 0);
        shuffle_counts[lane] = 0;
      }
      for (finished_lane_count = 0; finished_lane_count < 32;) {
        for (int lane = 0; lane < 32; ++lane) {
          threadIdx.x = 32 * warp + lane;
          swapcontext(&scheduler, &lanes[lane]);
        }
        if (finished_lane_count % 32) return 1;
      }
    }
  }
  return 0;
}
