// Plans the banded matmul, and finishes the pieces that it leaves.
#include "matmul_bands.cuh"

#include <span>
#include <vector>

#include "matmul_epilogue.cuh"

namespace ninfer::cuda {
namespace {

using namespace banded;

constexpr int kFinishedGroups = 4;  // by one block
constexpr int kMostBands = 12;      // in a pass, whose x should stay in L2

// A block for some rows of one panel. The grid's y counts from the first pair that is in pieces.
template <int kGroups>
__global__ void __launch_bounds__(kTeamThreads, 2) finish_pieces(const __grid_constant__ Work work) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  __shared__ streaming::EpilogueMemory memory;
  constexpr int kRows = 8 * kFinishedGroups, kRowThreads = kTeamThreads / kRows;
  let_next_kernel_start();
  const Division& division = work.division;
  const int pair = division.finished_pairs + blockIdx.y / kPairPanels, side = blockIdx.y % kPairPanels;
  const int band = blockIdx.x * kFinishedGroups / kGroups, first_group = blockIdx.x * kFinishedGroups % kGroups;
  const Part& part = work.part_of(pair);
  if (side >= part.panels_in(pair)) return;
  const NinferMatmul op = some_rows(work.op, blockIdx.x * kRows, kRows);
  streaming::PanelEpilogue<kFinishedGroups, false> epilogue(
      op, {part.outputs, part.first_column, part.first_panel(pair) + side, 0});
  const float constant = *epilogue.own_constant(part.layout.row_scales());
  const int first = division.piece_of(pair, 0), last = division.piece_of(pair, division.steps - 1);
  wait_for_inputs();

  epilogue.load_residual();
  const int row = threadIdx.x / kRowThreads;
  const float factor = norm_factor<kRowThreads>(op, min(row, op.rows - 1));
  float sums[kFinishedGroups][4] = {};
#pragma unroll 3
  for (int index = first; index <= last; index++) {
#pragma unroll
    for (int g = 0; g < kFinishedGroups; g++) {
      const float4 four = work.piece<kGroups>(index, band).sums[side][warp_index()][first_group + g][lane_index()];
      sums[g][0] += four.x, sums[g][1] += four.y, sums[g][2] += four.z, sums[g][3] += four.w;
    }
  }
  if (threadIdx.x % kRowThreads == 0) memory.norm_factors[row] = factor;
  __syncthreads();
  epilogue.apply(sums, constant, memory);
#endif
}

bool can_finish_whole_pairs(const NinferMatmul& op) {
  const auto is_aligned = [](const NinferMatrix& matrix) { return matrix.outputs % 8 == 0; };
  return op.epilogue == NINFER_STORE_FP32 ||
         (!writes_residual(op) && std::ranges::all_of(op.weights, op.weights + op.weight_count, is_aligned));
}

Division divide(const Gpu& gpu, const NinferMatmul& op, int bands, int pairs) {
  // What these take, in steps: leaving a piece, and the second kernel.
  constexpr int kPieceSteps = 2, kFinishingSteps = 4;
  const int crews = gpu.multiprocessors / bands, steps = ceil_div(op.weights[0].inputs, kStepColumns);
  const bool finishes = can_finish_whole_pairs(op);
  int shared = pairs % crews, sharers = 0;
  if (shared) {
    sharers = std::clamp(shared * steps / (2 * kPieceSteps), shared, crews);
    const auto longest = [&](int count) { return ceil_div(shared * steps, count); };
    // With the same number for each pair, nobody leaves two pieces.
    if (const int even = sharers / shared * shared; longest(even) <= longest(sharers) + kPieceSteps) sharers = even;
    if (steps <= longest(sharers) + (finishes ? kPieceSteps + kFinishingSteps : 0)) shared = sharers = 0;
  }
  const int whole = pairs - shared;
  return {bands,  std::min(crews, std::max(whole, sharers)), steps, whole, finishes ? whole : 0, shared * steps,
          sharers};
}

std::vector<Part> parts_of(const NinferMatmul& op) {
  std::vector<Part> parts;
  for (int column = 0, pair = 0; const NinferMatrix& matrix : std::span(op.weights, op.weight_count)) {
    const MatrixLayout layout(matrix);
    parts.push_back(
        {layout, matrix.format, matrix.outputs, column, pair + ceil_div(layout.panels(), kPairPanels), pair});
    column += matrix.outputs, pair = parts.back().end_pair;
  }
  return parts;
}

using Pass = std::function<void(void* pieces)>;

template <int kGroups>
Pass plan_pass(Gpu& gpu, const NinferMatmul& op, std::span<const Part> parts) {
  const int pairs = parts.back().end_pair;
  Launch launch{.x_map = map_x(op, 8 * kGroups), .work = {.op = op}};
  std::ranges::copy(parts, launch.work.parts);
  const Division division = launch.work.division = divide(gpu, op, ceil_div(op.rows, 8 * kGroups), pairs);
  for (const Part& part : parts) {
    const int weight_bytes = std::min(part.layout.panels(), kPairPanels) * part.layout.step_bytes();
    launch.stage_bytes = std::max(launch.stage_bytes, round_up(Ring<kGroups>::kXBytes + weight_bytes, 1024));
  }
  launch.stages = (gpu.shared_bytes_per_block - sizeof(Control)) / launch.stage_bytes;

  const Kernel multiply(gpu, multiply_bands<kGroups>, kThreads, launch.stages * launch.stage_bytes + sizeof(Control));
  const Kernel finish(gpu, finish_pieces<kGroups>, kTeamThreads);
  const dim3 unfinished(ceil_div(op.rows, 8 * kFinishedGroups), (pairs - division.finished_pairs) * kPairPanels);
  return [=](void* pieces) mutable {
    launch.work.pieces = pieces;
    multiply(division.crews * division.bands, launch);
    if (unfinished.y) finish(unfinished, launch.work);
  };
}

Pass plan_pass(Gpu& gpu, const NinferMatmul& op, std::span<const Part> parts, int most_bands) {
  if (op.rows <= 64) return plan_pass<8>(gpu, op, parts);
  // A band of 96 rows takes as long as about 104 of those in bands of 128.
  const int bands = ceil_div(op.rows, 96);
  if (bands <= most_bands && bands * 104 < round_up(op.rows, 128)) return plan_pass<12>(gpu, op, parts);
  return plan_pass<16>(gpu, op, parts);
}

}  // namespace

int64_t banded_scratch_bytes(const Gpu& gpu, const NinferMatmul& op) {
  const int tiles = parts_of(op).back().end_pair * std::min(ceil_div(op.rows, 96), kMostBands);
  const int unfinished = can_finish_whole_pairs(op) ? std::min(tiles, gpu.multiprocessors) : tiles;
  return (unfinished + gpu.multiprocessors) * sizeof(Piece<kMostGroups>);
}

Task plan_banded_matmul(Gpu& gpu, const NinferMatmul& op) {
  const std::vector<Part> parts = parts_of(op);
  const int most_bands = std::min(kMostBands, gpu.multiprocessors);
  std::vector<Pass> passes;
  for (int first = 0; first < op.rows;) {
    const int bands_left = ceil_div(op.rows - first, 8 * kMostGroups), passes_left = ceil_div(bands_left, most_bands);
    const NinferMatmul pass = some_rows(op, first, ceil_div(bands_left, passes_left) * 8 * kMostGroups);
    passes.push_back(plan_pass(gpu, pass, parts, most_bands));
    first += pass.rows;
  }
  return {banded_scratch_bytes(gpu, op), [passes = std::move(passes)](void* scratch) {
            for (const Pass& pass : passes) pass(scratch);
          }};
}

}  // namespace ninfer::cuda
