// Chooses each row's experts, and sorts the pairs by expert.
//
// Bound:   latency.
// Mapping: a warp chooses for a row, and one block sorts. For a few rows that block also chooses, which saves a launch.
// Promise: the order within an expert varies from run to run, but no result depends on it.
#include "draws.cuh"
#include "experts.cuh"
#include "ptx.cuh"
#include "rows.cuh"

namespace ninfer::cuda {
namespace {

constexpr int kThreads = 1024;
constexpr int kWarps = kThreads / kWarp;
static_assert(kThreads > NINFER_MOST_EXPERTS, "a thread for each expert, and one for the shared");

// By a warp. Lane j ends up with rank j.
__device__ void choose(const NinferExperts& op, const Routing& routing, int row) {
  const int lane = lane_index(), pair = row * (op.chosen + 1) + lane;
  if (op.batch.rows[row].slot < 0) {
    if (lane <= op.chosen) routing.experts[pair] = -1;
    return;
  }
  const float* logits = op.logits + int64_t(row) * op.logits_stride;
  const float factor = norm_factor<kWarp>(op.residual.normed.squares, row, op.first.gate_up.inputs, op.eps);
  const float shared_weight = sigmoid(logits[op.expert_count]);
  uint32_t scores[NINFER_MOST_EXPERTS / kWarp];  // in the order of the logits; 0 for what cannot be chosen
#pragma unroll
  for (int i = 0; i < NINFER_MOST_EXPERTS / kWarp; i++) {
    const int expert = i * kWarp + lane;
    scores[i] = expert < op.expert_count ? rank_of(comparable(logits[expert]), 0) >> 32 : 0;
  }

  int own = op.expert_count;
  for (int rank = 0; rank < op.chosen; rank++) {
    uint32_t best = 0, expert = 0;
#pragma unroll
    for (int i = 0; i < NINFER_MOST_EXPERTS / kWarp; i++) {
      if (scores[i] > best) best = scores[i], expert = i * kWarp + lane;
    }
    expert = __reduce_min_sync(kAllLanes, best == __reduce_max_sync(kAllLanes, best) ? expert : ~0u);
#pragma unroll
    for (int i = 0; i < NINFER_MOST_EXPERTS / kWarp; i++) {
      if (expert == i * kWarp + lane) scores[i] = 0;
    }
    if (lane == rank) own = expert;
  }
  const float logit = comparable(logits[own]), highest = __shfl_sync(kAllLanes, logit, 0);
  const float odds = lane < op.chosen ? expf(logit - highest) : 0, total = warp_sum(odds);
  if (lane > op.chosen) return;
  routing.experts[pair] = own;
  routing.weights[pair] = lane < op.chosen ? odds / total : shared_weight;
  if (lane == 0) routing.factors[row] = factor;
}

__global__ void __launch_bounds__(kThreads) choose_experts(const __grid_constant__ NinferExperts op, Routing routing) {
  begin_kernel();
  if (const int row = blockIdx.x * kWarps + warp_index(); row < op.batch.row_count) choose(op, routing, row);
}

// The sum over the block's earlier threads, and over all.
__device__ int2 sum_before(int2 value, int2& total) {
  __shared__ int2 by_warp[kWarps];
  const int2 running{warp_running_sum(value.x), warp_running_sum(value.y)};
  if (lane_index() == kWarp - 1) by_warp[warp_index()] = running;
  __syncthreads();
  const int2 other = by_warp[lane_index()];
  const bool earlier = lane_index() < warp_index();
  total = {__reduce_add_sync(kAllLanes, other.x), __reduce_add_sync(kAllLanes, other.y)};
  return {__reduce_add_sync(kAllLanes, earlier ? other.x : 0) + running.x - value.x,
          __reduce_add_sync(kAllLanes, earlier ? other.y : 0) + running.y - value.y};
}

__global__ void __launch_bounds__(kThreads)
    sort_pairs(const __grid_constant__ NinferExperts op, Routing routing, bool chooses) {
  __shared__ int places[kThreads];  // each expert's count, and then where its next pair goes
  places[threadIdx.x] = 0;
  begin_kernel();
  for (int row = warp_index(); chooses && row < op.batch.row_count; row += kWarps) choose(op, routing, row);
  __syncthreads();

  const int pairs = op.batch.row_count * (op.chosen + 1);
  const auto for_each_pair = [&](auto body) {
#pragma unroll 4
    for (int pair = threadIdx.x; pair < pairs; pair += kThreads) {
      if (const int expert = routing.experts[pair]; expert >= 0) body(pair, expert);
    }
    __syncthreads();
  };
  for_each_pair([&](int, int expert) { atomicAdd(&places[expert], 1); });

  const int expert = threadIdx.x, count = places[expert];
  int2 total;
  const int2 before = sum_before({count, ceil_div(count, routing.bundle_pairs)}, total);
  places[expert] = before.x;
  for (int done = 0, index = before.y; done < count; done += routing.bundle_pairs) {
    routing.bundles[index++] = {expert, before.x + done, min(count - done, routing.bundle_pairs)};
  }
  for (int index = total.y + threadIdx.x; index < routing.most_bundles; index += kThreads) routing.bundles[index] = {};
  if (op.uses && count && expert < op.expert_count) atomicAdd(op.uses + expert, count);
  __syncthreads();
  for_each_pair([&](int pair, int expert) { routing.sorted[atomicAdd(&places[expert], 1)] = pair; });
}

}  // namespace

std::function<void(const Routing&)> plan_routing(Gpu& gpu, const NinferExperts& op) {
  const Kernel choose(gpu, choose_experts, kThreads);
  const Kernel sort(gpu, sort_pairs, kThreads);
  return [=](const Routing& routing) {
    const int blocks = ceil_div(op.batch.row_count, kWarps);
    if (blocks > 1) choose(blocks, op, routing);
    sort(1, op, routing, blocks == 1);
  };
}

}  // namespace ninfer::cuda
