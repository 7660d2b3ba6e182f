// Drafts that continue an earlier occurrence of a sequence's last tokens.
//
// Bound:   latency.
// Mapping: a block for each sequence. A thread looks further back only where it finds the very last token.
#include "../common/lanes.h"
#include "gpu.cuh"
#include "numeric.cuh"
#include "ptx.cuh"

namespace ninfer::cuda {
namespace {

constexpr int kThreads = 1024;
constexpr int kLoadsInFlight = 16;

__global__ void __launch_bounds__(kThreads, 1) find_copy(NinferFindCopy op) {
  begin_kernel();
  const NinferSequence sequence = op.batch.sequences[blockIdx.x];
  if (sequence.rows == 0) return;
  NinferLane& lane = op.lanes[sequence.slot];
  const int32_t* history = history_of(op, sequence.slot);
  const int last = lane.known - 1, last_token = history[last];

  unsigned long long best = 0;  // the length, then the source
  for (int first = threadIdx.x; first < last; first += kLoadsInFlight * kThreads) {
    uint32_t hits = 0;
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; i++) hits |= (history[min(first + i * kThreads, last)] == last_token) << i;
    for (; hits; hits &= hits - 1) {
      const int end = first + (__ffs(hits) - 1) * kThreads;
      if (end >= last) break;
      int length = 1;
      while (length < NINFER_LONGEST_MATCH && length <= end && history[end - length] == history[last - length])
        length++;
      best = max(best, (unsigned long long)length << 32 | (end + 1));
    }
  }
  best = block_max<kThreads>(best);
  if (threadIdx.x != 0) return;
  lane.copy_source = int(best);
  lane.copy_length = op.lengths[sequence.slot] = int(best >> 32);
}

__global__ void draft_from_copy(NinferCopyDraft op) {
  begin_kernel();
  const NinferSequence sequence = op.batch.sequences[blockIdx.x];
  if (sequence.rows) copy_draft(op, sequence.slot);
}

}  // namespace

Task plan(Gpu& gpu, const NinferFindCopy& op) {
  const Kernel kernel(gpu, find_copy, kThreads);
  return {0, [=](void*) { kernel(op.batch.sequence_count, op); }};
}

Task plan(Gpu& gpu, const NinferCopyDraft& op) {
  const Kernel kernel(gpu, draft_from_copy, 1);
  return {0, [=](void*) { kernel(op.batch.sequence_count, op); }};
}

}  // namespace ninfer::cuda
