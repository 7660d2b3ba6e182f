// Into and out of a residual of several streams.
//
// Bound:   memory in a prefill, latency otherwise.
// Mapping: for a few rows, one kernel does all of a mix. Its block has 16 columns and 8 rows, and a warp for each
//          stream, which decodes its weights before the inputs are ready. More rows go through a matmul.
#include "matmul.cuh"
#include "ptx.cuh"
#include "streams.cuh"

namespace ninfer::cuda {
namespace {

__global__ void __launch_bounds__(kStreamThreads) inject(const __grid_constant__ NinferInject op) {
  let_next_kernel_start();
  const StreamShare share(op.streams);
  float x[8] = {}, y[8] = {}, weights[8];
  if (op.norm_weight) share.load(weights, op.norm_weight + share.wide_column());
  wait_for_inputs();
  if (!op.starts) share.load(x, op.streams.values + share.element());
  if (op.y) share.load(y, op.y + share.row() * op.streams.width + share.column());
  const float gate = op.gates ? op.gates[share.row() * op.gates_stride + share.stream()] : 0;
  const float factor = 2 / (1 + expf(-gate / NINFER_STREAMS));
#pragma unroll
  for (int i = 0; i < 8; i++) x[i] = op.y && share.present() ? fmaf(factor, y[i], x[i]) : x[i];
  if (share.present()) store_floats(op.streams.values + share.element(), x);
  if (!op.norm_weight) return;
  share.normalise(x, weights, op.eps);
  if (share.present()) store_narrowed(op.streams.normed + share.element(), x);
}

constexpr int kThreads = NINFER_STREAMS * kWarp;
constexpr int kMostTiles = 5, kMostFewRows = 64;

__device__ __forceinline__ void lift(NinferBf16* target, const NinferMix& op, int64_t row, int column) {
  float x[8];
  load_floats(x, op.lowered + row * op.lowered_stride + column);
#pragma unroll
  for (float& value : x) value = silu(value / NINFER_STREAMS);
  store_narrowed(target, x);
}

// The grid is [runs of 16 columns, groups of 8 rows].
template <class Format>
__global__ void __launch_bounds__(kThreads) mix_few_rows(const __grid_constant__ NinferMix op, MatrixLayout layout) {
  constexpr int kColumns = kMostTiles * kTileColumns;
  __shared__ alignas(16) NinferBf16 lifted[8][kColumns + 8];  // the padding spreads rows over the banks
  __shared__ float gates[NINFER_STREAMS][8][kTileRows];
  let_next_kernel_start();
  const int width = op.streams.width, rank = op.up.inputs, first_output = warp_index() * width + blockIdx.x * kTileRows;
  uint32_t weights[kMostTiles][4][4] = {};
#pragma unroll
  for (int tile = 0; tile < kMostTiles; tile++) {
    const int column = min(tile * kTileColumns, rank - 1);  // a tile past the end meets zeros
    TileShare<Format> share;
    share.load(layout, layout.step(first_output, column), column / kTileColumns % kStepTiles,
               first_output / kTileRows % kPanelTiles);
    share.decode(weights[tile]);
  }
  const float* row_scales = layout.row_scales() + first_output + lane_index() / 4;
  const float scales[] = {row_scales[0], row_scales[8]};
  wait_for_inputs();

  const int first_row = blockIdx.y * 8, own_row = threadIdx.x / kTileRows, own_column = threadIdx.x % kTileRows;
  const int64_t row = min(first_row + own_row, op.streams.rows - 1), column = blockIdx.x * kTileRows + own_column;
  NinferBf16 normed[NINFER_STREAMS];
#pragma unroll
  for (int s = 0; s < NINFER_STREAMS; s++) normed[s] = op.streams.normed[(row * NINFER_STREAMS + s) * width + column];
#pragma unroll
  for (int first = 0; first < kColumns; first += kTileRows * 8) {
    const int at = first + own_column * 8;
    if (at < rank) {
      lift(&lifted[own_row][at], op, row, at);
    } else if (at < kColumns) {
      *reinterpret_cast<uint4*>(&lifted[own_row][at]) = {};
    }
  }
  __syncthreads();

  float sums[2][4] = {};
#pragma unroll
  for (int k = 0; k < 4 * kMostTiles; k += 2) {
    uint32_t x[4];
    load_matrices(x, &lifted[lane_index() % 8][k * 16 + lane_index() / 8 * 8]);
    mma(sums[0], weights[k / 4][k % 4], x[0], x[1]);
    mma(sums[1], weights[k / 4][k % 4 + 1], x[2], x[3]);
  }
#pragma unroll
  for (int i = 0; i < 4; i++) {
    gates[warp_index()][lane_index() % 4 * 2 + i % 2][lane_index() / 4 + i / 2 * 8] =
        sigmoid((sums[0][i] + sums[1][i]) * scales[i / 2]);
  }
  __syncthreads();
  if (first_row + own_row >= op.streams.rows) return;

  float x = 0;
#pragma unroll
  for (int s = 0; s < NINFER_STREAMS; s++) x = fmaf(gates[s][own_row][own_column], widen(normed[s]), x);
  op.layer.normed.values[row * width + column] = narrow(x / NINFER_STREAMS);
  op.layer.values[row * width + column] = 0;
  if (column < squares_per_row(width)) op.layer.normed.squares[row * squares_per_row(width) + column] = 0;
}

// In these two, a block for each row.
__global__ void __launch_bounds__(kThreads) lift_rows(const __grid_constant__ NinferMix op, NinferBf16* lifted) {
  begin_kernel();
  for (int column = threadIdx.x * 8; column < op.up.inputs; column += kThreads * 8) {
    lift(lifted + int64_t(blockIdx.x) * op.up.inputs + column, op, blockIdx.x, column);
  }
}

__global__ void __launch_bounds__(kThreads) mix_rows(const __grid_constant__ NinferMix op, Products products) {
  begin_kernel();
  const int64_t row = blockIdx.x;
  const int width = op.streams.width;
  for (int column = threadIdx.x * 8; column < width; column += kThreads * 8) {
    float x[8] = {}, gates[8];
#pragma unroll
    for (int s = 0; s < NINFER_STREAMS; s++) {
      const Packed<8> normed = load_packed<8>(op.streams.normed + (row * NINFER_STREAMS + s) * width + column);
      products.load(gates, row, s * width + column);
#pragma unroll
      for (int i = 0; i < 8; i++) x[i] = fmaf(sigmoid(gates[i]) / NINFER_STREAMS, normed[i], x[i]);
    }
    store_narrowed(op.layer.normed.values + row * width + column, x);
    store_floats<8>(op.layer.values + row * width + column, {});
  }
  if (threadIdx.x < squares_per_row(width)) op.layer.normed.squares[row * squares_per_row(width) + threadIdx.x] = 0;
}

}  // namespace

Task plan(Gpu& gpu, const NinferInject& op) {
  const Kernel kernel(gpu, inject, kStreamThreads);
  return {0, [=](void*) { kernel(op.streams.rows * NINFER_STREAMS, op); }};
}

Task plan(Gpu& gpu, const NinferMix& op) {
  const int rows = op.streams.rows;
  if (rows <= kMostFewRows && op.up.inputs <= kMostTiles * kTileColumns) {
    const Kernel mix(gpu, with_format(op.up.format, [](auto format) { return mix_few_rows<decltype(format)>; }),
                     kThreads);
    return {0, [=](void*) { mix(dim3(op.streams.width / kTileRows, ceil_div(rows, 8)), op, MatrixLayout(op.up)); }};
  }
  ScratchLayout layout;
  const auto lifted = layout.take<NinferBf16>(int64_t(rows) * op.up.inputs);
  const Multiplier multiply = plan_products(gpu, rows, op.up, layout);
  const Kernel lift(gpu, lift_rows, kThreads);
  const Kernel mix(gpu, mix_rows, kThreads);
  return {layout.bytes(), [=](void* scratch) {
            lift(rows, op, lifted.in(scratch));
            mix(rows, op, multiply(lifted.in(scratch), scratch));
          }};
}

}  // namespace ninfer::cuda
