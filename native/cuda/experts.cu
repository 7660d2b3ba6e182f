// A mixture of experts: after the routing, a grouped matmul for gate and up, another for down, and the weighted sum.
//
// Bound:    memory when decoding, where each chosen expert is read once; the tensor cores in a prefill.
// Mapping:  a block for each panel of each bundle (see experts.cuh). It gathers the bundle's rows as it fetches them,
//           into a ring of stages that all of its eight warps both fill and multiply.
// Ordering: the first matmul lets the second start only once the routing is done, so that can fetch its weights early.
#include <algorithm>

#include "experts.cuh"
#include "matmul_step.cuh"
#include "rows.cuh"

namespace ninfer::cuda {
namespace {

constexpr int kThreads = kPanelTiles * kWarp;
constexpr int kMostStages = 4;
constexpr int kResultStride = kPanelRows + 8;  // the padding spreads rows over the banks

// Gate and up, or down, of the routed experts or of the shared one.
struct Side {
  MatrixLayout layout;
  int format;
  int outputs;
  int inputs;
};

struct Projection {
  Side routed, shared;
  int64_t expert_bytes;
  int expert_count;
  int pairs_per_row;
  bool gated;           // x has a row for each row of the batch, and not for each pair; the epilogue is SwiGLU
  const NinferBf16* x;  // [rows or pairs, x_stride]
  int x_stride;
  NinferBf16* out;  // [pairs, out_stride]
  int out_stride;
  int panels;  // of the taller side
  int stage_bytes;
  int stages_ahead;  // 1 or 3, so that the ring's size is a power of two
  Routing routing;
};

template <int kGroups, bool kWarpgroups>
class BundlePanel {
 public:
  static constexpr int kRows = 8 * kGroups;

  __device__ BundlePanel(const Projection& projection, Bundle bundle, const Side& side, int panel, uint8_t* memory)
      : projection_(projection),
        bundle_(bundle),
        side_(side),
        layout_(side.layout.moved(&side == &projection.routed ? bundle.expert * projection.expert_bytes : 0)),
        panel_(panel),
        memory_(memory) {}

  __device__ __forceinline__ void run() {
    const int warp = __shfl_sync(kAllLanes, warp_index(), 0);
    for (int step = 0; step < projection_.stages_ahead; step++) fetch_weights(step);
    find_rows();
    const float* row_scales = layout_.row_scales() + panel_ * kPanelRows + warp * kTileRows + lane_index() / 4;
    const float2 scales{row_scales[0], row_scales[8]};
    wait_for_inputs();
    for (int step = 0; step < projection_.stages_ahead; step++) fetch_x(step);

    float sums[kGroups][4] = {};
    with_format(side_.format, [&]<class Format>(Format) {
      for (int step = 0; step < layout_.steps_across(); step++) {
        projection_.stages_ahead > 1 ? wait_for_copies<kMostStages - 2>() : wait_for_copies<0>();
        if constexpr (kWarpgroups) fence_async_proxy();
        __syncthreads();
        fetch_weights(step + projection_.stages_ahead);
        fetch_x(step + projection_.stages_ahead);
        const StepProduct<kGroups, kWarpgroups> product{layout_, stage(step), stage(step) + kXBytes, warp};
        product.template add_to<Format>(sums, [] {});
      }
    });
    wait_for_copies<0>();
    __syncthreads();
    stage_results(sums, scales, warp);
    __syncthreads();
    write_results();
  }

 private:
  static constexpr int kXBytes = kStepTiles * x_tile_bytes(kGroups);
  static constexpr int kRowChunks = kStepColumns / 8, kRowsAtOnce = kThreads / kRowChunks;
  static constexpr int kThreadRows = ceil_div(kRows, kRowsAtOnce);

  __device__ uint8_t* stage(int step) const {
    return memory_ + (step & projection_.stages_ahead) * projection_.stage_bytes;
  }
  __device__ NinferBf16* results(int row) const { return reinterpret_cast<NinferBf16*>(memory_) + row * kResultStride; }
  __device__ static int own_row(int i) { return i * kRowsAtOnce + threadIdx.x / kRowChunks; }
  __device__ int pair_of(int row) const {
    return projection_.routing.sorted[bundle_.first + min(row, bundle_.count - 1)];
  }

  __device__ __forceinline__ void find_rows() {
#pragma unroll
    for (int i = 0; i < kThreadRows; i++) {
      const int pair = pair_of(own_row(i));
      x_rows_[i] = projection_.gated ? pair / projection_.pairs_per_row : pair;
    }
  }

  __device__ __forceinline__ void fetch_weights(int step) const {
    if (step >= layout_.steps_across()) return;
    const uint8_t* source = layout_.step(panel_ * kPanelRows, step * kStepColumns);
#pragma unroll 1
    for (int at = threadIdx.x * 16; at < layout_.step_bytes(); at += kThreads * 16) {
      copy_async(stage(step) + kXBytes + at, source + at);
    }
  }

  // Ends the step's group of copies. Rows past the bundle keep whatever they held, which only their own sums see.
  __device__ __forceinline__ void fetch_x(int step) const {
    const int chunk = threadIdx.x % kRowChunks, column = step * kStepColumns + chunk * 8;
#pragma unroll
    for (int i = 0; i < kThreadRows; i++) {
      const int row = own_row(i);
      if (step >= layout_.steps_across() || row >= bundle_.count) continue;
      copy_async(
          stage(step) + chunk / 8 * x_tile_bytes(kGroups) + row * kXRowBytes + swizzled_chunk(row, chunk % 8) * 16,
          projection_.x + int64_t(x_rows_[i]) * projection_.x_stride + min(column, side_.inputs - 8),
          column < side_.inputs);
    }
    commit_copies();
  }

  // By way of shared memory, so that whole lines go out.
  __device__ __forceinline__ void stage_results(const float (&sums)[kGroups][4], float2 scales, int warp) const {
    const int g = lane_index() / 4;
#pragma unroll
    for (int i = 0; i < 2 * kGroups; i++) {
      const int row = i / 2 * 8 + lane_index() % 4 * 2 + i % 2;
      const float upper = sums[i / 2][i % 2] * scales.x, lower = sums[i / 2][i % 2 + 2] * scales.y;
      if (projection_.gated) {
        const float factor = projection_.routing.factors[pair_of(row) / projection_.pairs_per_row];
        results(row)[warp * NINFER_INTERLEAVE_ROWS + g] = narrow(silu(upper * factor) * lower * factor);
      } else {
        results(row)[warp * kTileRows + g] = narrow(upper), results(row)[warp * kTileRows + g + 8] = narrow(lower);
      }
    }
  }

  __device__ __forceinline__ void write_results() const {
    const int halving = projection_.gated, own_column = threadIdx.x % kRowChunks * 8;
    const int column = (panel_ * kPanelRows >> halving) + own_column;
    if (own_column >= kPanelRows >> halving || column >= side_.outputs >> halving) return;
#pragma unroll
    for (int i = 0; i < kThreadRows; i++) {
      const int row = own_row(i);
      if (row >= bundle_.count) continue;
      *reinterpret_cast<uint4*>(projection_.out + int64_t(pair_of(row)) * projection_.out_stride + column) =
          *reinterpret_cast<const uint4*>(results(row) + own_column);
    }
  }

  const Projection& projection_;
  Bundle bundle_;
  const Side& side_;
  MatrixLayout layout_;
  int panel_;
  uint8_t* memory_;
  int x_rows_[kThreadRows];
};

template <int kGroups, bool kWarpgroups>
__global__ void __launch_bounds__(kThreads, 2) project_bundles(const __grid_constant__ Projection projection) {
#ifndef __CUDA_ARCH_FEAT_SM90_ALL
  if constexpr (kWarpgroups) return;  // never launched, and slow to compile
#endif
  extern __shared__ __align__(1024) uint8_t memory[];
  if (projection.gated) wait_for_inputs();
  let_next_kernel_start();
  const Bundle loaded = projection.routing.bundles[blockIdx.x / projection.panels];
  // The shuffles tell the compiler that warps do not diverge.
  const Bundle bundle{__shfl_sync(kAllLanes, loaded.expert, 0), loaded.first, __shfl_sync(kAllLanes, loaded.count, 0)};
  const Side& side = bundle.expert < projection.expert_count ? projection.routed : projection.shared;
  const int panel = blockIdx.x % projection.panels;
  if (bundle.count == 0 || panel >= side.layout.panels()) return wait_for_inputs();
  BundlePanel<kGroups, kWarpgroups>(projection, bundle, side, panel, memory).run();
}

// A block for each row, and a thread for each 8 columns at a time.
__global__ void __launch_bounds__(kThreads)
    add_experts(const __grid_constant__ NinferExperts op, const float* weights, const NinferBf16* results) {
  begin_kernel();
  const int64_t row = blockIdx.x;
  const int width = op.first.down.outputs, pairs = op.chosen + 1;
  if (op.batch.rows[row].slot < 0) return;
  for (int column = threadIdx.x * 8; column < round_up(width, kWarp * 8); column += kThreads * 8) {
    float y[8] = {};
#pragma unroll
    for (int rank = 0; rank <= NINFER_MOST_CHOSEN; rank++) {
      const int64_t pair = row * pairs + min(rank, op.chosen);
      const Packed<8> result = load_packed<8>(results + pair * width + min(column, width - 8));
      const float weight = weights[pair];
#pragma unroll
      for (int i = 0; i < 8; i++) y[i] = rank < pairs ? fmaf(weight, result[i], y[i]) : y[i];
    }
    write_residual(op.residual, row, width, column, y, true);
  }
}

Side side_of(const NinferMatrix& matrix) {
  return {MatrixLayout(matrix), matrix.format, matrix.outputs, matrix.inputs};
}

int largest_stage(std::initializer_list<NinferMatrix> matrices, int groups) {
  int bytes = 0;
  for (const NinferMatrix& matrix : matrices) bytes = std::max(bytes, stage_bytes(MatrixLayout(matrix), groups));
  return bytes;
}

// Groups of 8 pairs in a bundle: enough for most experts to need one bundle.
int choose_groups(const NinferExperts& op) {
  const auto matrices = {op.first.gate_up, op.first.down, op.shared.gate_up, op.shared.down};
  const int usual_pairs = op.batch.row_count * op.chosen / op.expert_count;
  if (usual_pairs < 6) return 1;
  const bool scaled = std::ranges::any_of(matrices, &NinferMatrix::group);
  return usual_pairs < 28 || scaled ? kMostScaledRows / 8 : 8;
}

template <int kGroups>
auto kernel_for(const Gpu& gpu) {
  return gpu.features.warpgroup_mma ? project_bundles<kGroups, true> : project_bundles<kGroups, false>;
}

}  // namespace

Task plan(Gpu& gpu, const NinferExperts& op) {
  const int groups = choose_groups(op), bundle_pairs = 8 * groups, rows = op.batch.row_count;
  const int routed_pairs = rows * op.chosen, pairs = routed_pairs + rows;
  const int most_bundles =
      std::min(routed_pairs, op.expert_count + routed_pairs / bundle_pairs) + ceil_div(rows, bundle_pairs);
  const int width = op.first.down.outputs, hidden_width = std::max(op.first.down.inputs, op.shared.down.inputs);

  ScratchLayout layout;
  const auto experts = layout.take<int>(pairs), sorted = layout.take<int>(pairs);
  const auto weights = layout.take<float>(pairs), factors = layout.take<float>(rows);
  const auto bundles = layout.take<Bundle>(most_bundles);
  const auto hidden = layout.take<NinferBf16>(int64_t(pairs) * hidden_width);
  const auto results = layout.take<NinferBf16>(int64_t(pairs) * width);

  const auto plan_projection = [&](const NinferMatrix& routed, const NinferMatrix& shared, bool gated) {
    Projection projection{side_of(routed), side_of(shared), op.expert_bytes, op.expert_count, op.chosen + 1, gated};
    projection.x_stride = gated ? width : hidden_width, projection.out_stride = gated ? hidden_width : width;
    projection.panels = std::max(projection.routed.layout.panels(), projection.shared.layout.panels());
    projection.stage_bytes = largest_stage({routed, shared}, groups);
    const int stages = kMostStages * projection.stage_bytes <= gpu.shared_bytes_per_block ? kMostStages : 2;
    projection.stages_ahead = stages - 1;
    const auto choose = groups == 1 ? kernel_for<1> : groups == 4 ? kernel_for<4> : kernel_for<8>;
    const Kernel kernel(gpu, choose(gpu), kThreads, stages * projection.stage_bytes);
    return [=](const Routing& routing, const NinferBf16* x, NinferBf16* out) {
      Projection placed = projection;
      placed.routing = routing, placed.x = x, placed.out = out;
      kernel(most_bundles * projection.panels, placed);
    };
  };
  const auto route = plan_routing(gpu, op);
  const auto project_up = plan_projection(op.first.gate_up, op.shared.gate_up, true);
  const auto project_down = plan_projection(op.first.down, op.shared.down, false);
  const Kernel add(gpu, add_experts, kThreads);

  return {layout.bytes(), [=](void* scratch) {
            const Routing routing{experts.in(scratch), weights.in(scratch), factors.in(scratch), sorted.in(scratch),
                                  bundles.in(scratch), most_bundles,        bundle_pairs};
            route(routing);
            project_up(routing, op.residual.normed.values, hidden.in(scratch));
            project_down(routing, hidden.in(scratch), results.in(scratch));
            add(rows, op, routing.weights, results.in(scratch));
          }};
}

}  // namespace ninfer::cuda
