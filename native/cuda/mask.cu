// Takes the tokens that the host has ruled out from rows of logits.
//
// Bound:   latency: the masks come over PCIe.
// Mapping: a lane reads one word of a mask, and the warp then goes through its 32 words together.
#include "../common/lanes.h"
#include "gpu.cuh"
#include "numeric.cuh"
#include "ptx.cuh"

namespace ninfer::cuda {
namespace {

constexpr int kThreads = 1024;

__global__ void __launch_bounds__(kThreads) apply_masks(NinferMask op) {
  __shared__ const uint32_t* mask;
  begin_kernel();
  if (!*op.enabled) return;
  if (threadIdx.x == 0) mask = mask_of(op, blockIdx.z, blockIdx.y);
  __syncthreads();
  if (!mask) return;

  const int index = blockIdx.x * kThreads + threadIdx.x, first_token = (index - lane_index()) * 32;
  const uint32_t word = index < mask_words(op) ? __ldcv(mask + index) : 0;
  float* logits = op.logits + int64_t(blockIdx.z * gridDim.y + blockIdx.y) * op.logits_stride;
#pragma unroll 8
  for (int i = 0; i < kWarp; i++) {
    const int token = first_token + i * 32 + lane_index();
    const bool allowed = __shfl_sync(kAllLanes, word, i) >> lane_index() & 1;
    if (!allowed && token < op.token_count) logits[token] = -INFINITY;
  }
}

}  // namespace

Task plan(Gpu& gpu, const NinferMask& op) {
  const Kernel kernel(gpu, apply_masks, kThreads);
  const dim3 grid(ceil_div(mask_words(op), kThreads), logit_rows(op.batch), op.batch.sequence_count);
  return {0, [=](void*) { kernel(grid, op); }};
}

}  // namespace ninfer::cuda
