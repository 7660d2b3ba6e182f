// A mixture of experts: the routing, a grouped matmul for gate and up, another for down, and the weighted sum.
//
// Ordering: the sum starts only after the routing has ended, so it reads that, and the residual, early. The host
//           computes its misses meanwhile, and is awaited there.
#include <algorithm>

#include "experts.cuh"
#include "experts_plea.cuh"
#include "matmul_step.cuh"
#include "rows.cuh"

namespace ninfer::cuda {
namespace {

constexpr int kSumThreads = 64;
constexpr int kSumColumns = kSumThreads * 8;

// By a warp, whose lane j asks about rank j. A lost pair has no result.
__device__ const NinferBf16* await_result(const NinferExperts& op, int source, int slot, int64_t pair,
                                          const NinferBf16* results) {
  if (source >= 0 && await_verdict(op.mailbox, source, NINFER_COMPUTING) != NINFER_COMPUTED) source = kFromNowhere;
  __syncwarp();
  if (source != kFromNowhere) return (source >= 0 ? op.mailbox.results : results) + pair * op.first.down.outputs;
  op.spoiled[slot] = 1;
  return nullptr;
}

// The grid is [rows, runs of columns], and a thread has 8 columns.
template <int kMostPairs>
__global__ void __launch_bounds__(kSumThreads)
    add_experts(const __grid_constant__ NinferExperts op, Routing routing, const NinferBf16* results) {
  let_next_kernel_start();
  const int64_t row = blockIdx.x;
  const int width = op.first.down.outputs, pairs = op.chosen + 1, slot = op.batch.rows[row].slot;
  const int column = blockIdx.y * kSumColumns + threadIdx.x * 8, read_column = min(column, width - 8);
  if (slot < 0) return wait_for_inputs();
  prefetch(op.residual.norm_weight + read_column);
  prefetch(op.residual.values + row * width + read_column);
  const int64_t own_pair = row * pairs + min(lane_index(), op.chosen);
  const float own_weight = routing.weights[own_pair];
  const int source = op.places && lane_index() < pairs ? routing.sources[own_pair] : kFromDevice;
  wait_for_inputs();  // first, or the polling would take the bus from the misses that the device reads
  if (op.mailbox.plea && (row | column) == 0) report_fetch(op.mailbox, *routing.fetch_start);
  const NinferBf16* own_result = await_result(op, source, slot, own_pair, results);

  uint4 loaded[kMostPairs];
#pragma unroll
  for (int rank = 0; rank < kMostPairs; rank++) {
    const auto* result = reinterpret_cast<const NinferBf16*>(__shfl_sync(kAllLanes, uint64_t(own_result), rank));
    loaded[rank] = result && rank < pairs ? __ldcv(reinterpret_cast<const uint4*>(result + read_column)) : uint4{};
  }
  float y[8] = {};
#pragma unroll
  for (int rank = 0; rank < kMostPairs; rank++) {
    const float weight = __shfl_sync(kAllLanes, own_weight, rank);
    const Packed<8> result{loaded[rank].x, loaded[rank].y, loaded[rank].z, loaded[rank].w};
#pragma unroll
    for (int i = 0; i < 8; i++) y[i] = fmaf(weight, result[i], y[i]);
  }
  write_residual(op.residual, row, width, column, y, true);
}

struct Projectors {
  int bundle_pairs;
  Projector up, down;
};

// Bundles are large enough for most experts to need only one.
Projectors plan_projections(Gpu& gpu, const NinferExperts& op, const Projection& up, const Projection& down) {
  const int usual_pairs = op.batch.row_count * op.chosen / op.expert_count;
  if (usual_pairs < 6) {
    const auto first = plan_by_strips(gpu, up), second = plan_by_strips(gpu, down);
    if (first && second) return {8, *first, *second};
  }
  const auto matrices = {op.first.gate_up, op.first.down, op.shared.gate_up, op.shared.down};
  const int pairs = usual_pairs < 28 || std::ranges::any_of(matrices, &NinferMatrix::group) ? kMostScaledRows : 64;
  return {pairs, plan_by_panels(gpu, up, pairs), plan_by_panels(gpu, down, pairs)};
}

}  // namespace

Task plan(Gpu& gpu, const NinferExperts& op) {
  const int width = op.first.down.outputs, hidden_width = std::max(op.first.down.inputs, op.shared.down.inputs);
  const uint32_t row_share = (uint64_t{1} << 32) / (op.chosen + 1) + 1;
  Projection up{Side(op.first.gate_up), Side(op.shared.gate_up), true, row_share, width, hidden_width};
  Projection down{Side(op.first.down), Side(op.shared.down), false, row_share, hidden_width, width};
  const Projectors project = plan_projections(gpu, op, up, down);
  const int rows = op.batch.row_count, routed_pairs = rows * op.chosen, pairs = routed_pairs + rows;
  const int most_bundles = std::min(routed_pairs, op.expert_count + routed_pairs / project.bundle_pairs) +
                           ceil_div(rows, project.bundle_pairs);

  ScratchLayout layout;
  const auto experts = layout.take<int>(pairs), sources = layout.take<int>(pairs), sorted = layout.take<int>(pairs);
  const auto weights = layout.take<float>(pairs), factors = layout.take<float>(rows);
  const auto bundles = layout.take<Bundle>(most_bundles);
  const auto fetch_start = layout.take<uint64_t>(1);
  const auto hidden = layout.take<NinferBf16>(int64_t(pairs) * hidden_width);
  const auto results = layout.take<NinferBf16>(int64_t(pairs) * width);
  const auto route = plan_routing(gpu, op);
  const Kernel add(gpu, op.chosen <= 8 ? add_experts<9> : add_experts<NINFER_MOST_CHOSEN + 1>, kSumThreads);

  return {layout.bytes(), [=](void* scratch) mutable {
            const Routing routing{experts.in(scratch),     sources.in(scratch), weights.in(scratch),
                                  factors.in(scratch),     sorted.in(scratch),  bundles.in(scratch),
                                  fetch_start.in(scratch), most_bundles,        project.bundle_pairs};
            up.routing = down.routing = routing;
            up.x = op.residual.normed.values, down.x = up.out = hidden.in(scratch), down.out = results.in(scratch);
            route(routing);
            project.up(up);
            project.down(down);
            add(dim3(rows, ceil_div(width, kSumColumns)), op, routing, down.out);
          }};
}

}  // namespace ninfer::cuda
