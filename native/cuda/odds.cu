// Log-probabilities of the tokens that were drawn, and of the likeliest.
//
// Bound:   latency. Rows of lanes that did not ask cost only the launch.
// Mapping: a block for each row. Warps find each slice's best token; the likeliest then come off one at a time, and
//          only the slice that lost its best is read again.
#include "draws.cuh"
#include "ptx.cuh"

namespace ninfer::cuda {
namespace {

constexpr int kThreads = 1024;

__global__ void __launch_bounds__(kThreads, 1) find_odds(NinferFindOdds op) {
  extern __shared__ Rank slice_bests[];
  begin_kernel();
  const NinferDraws& draws = op.draws;
  const OddsRequest request = odds_request(op, blockIdx.y, blockIdx.x);
  if (!request.out) return;
  const int slices = ceil_div(draws.columns, kSliceColumns);
  const auto logit = [&](int column) { return comparable(request.logits[column]); };

  const auto find_best_below = [&](int slice, Rank bound) {
    Rank best = 0;
#pragma unroll
    for (int i = 0; i < kSliceColumns; i += kWarp) {
      const int column = min(slice * kSliceColumns + i + lane_index(), draws.columns - 1);
      if (const Rank rank = rank_of(logit(column), column); rank < bound) best = max(best, rank);
    }
    best = warp_max(best);
    if (lane_index() == 0) slice_bests[slice] = best;
  };
  const auto best_of_all = [&] {
    __syncthreads();
    Rank best = 0;
    for (int slice = threadIdx.x; slice < slices; slice += kThreads) best = max(best, slice_bests[slice]);
    return block_max<kThreads>(best);
  };

  for (int slice = warp_index(); slice < slices; slice += kThreads / kWarp) find_best_below(slice, ~Rank(0));
  const float highest = logit(index_of(best_of_all()));
  float total = 0;
#pragma unroll 8
  for (int column = threadIdx.x; column < draws.columns; column += kThreads) total += __expf(logit(column) - highest);
  const float log_total = logf(block_sum<kThreads>(total));
  const auto logprob = [&](int column) { return logit(column) - highest - log_total; };

  if (threadIdx.x == 0) request.out->drawn = logprob(request.token);
  for (int place = 0; place < request.count; place++) {
    const Rank best = best_of_all();
    if (warp_index() == 0) find_best_below(index_of(best) / kSliceColumns, best);
    if (threadIdx.x == 0)
      request.out->tokens[place] = index_of(best), request.out->logprobs[place] = logprob(index_of(best));
  }
}

}  // namespace

Task plan(Gpu& gpu, const NinferFindOdds& op) {
  const Kernel kernel(gpu, find_odds, kThreads, ceil_div(op.draws.columns, kSliceColumns) * sizeof(Rank));
  return {0, [=](void*) { kernel(dim3(logit_rows(op.draws.batch), op.draws.batch.sequence_count), op); }};
}

}  // namespace ninfer::cuda
