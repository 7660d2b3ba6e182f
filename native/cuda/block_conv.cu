// DFlash2's convolution along a block of rows.
//
// Bound:   latency.
// Mapping: a thread for each 8 columns of a row.
#include "gpu.cuh"
#include "ptx.cuh"
#include "rows.cuh"

namespace ninfer::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kTaps = 2;

__global__ void __launch_bounds__(kThreads) convolve_block(NinferBlockConv op) {
  let_next_kernel_start();
  const int64_t row = blockIdx.x;
  const int column = (blockIdx.y * kThreads + threadIdx.x) * 8, inside = min(column, op.width - 8);
  const int taps = row % op.batch.width ? kTaps : 1, groups = op.width / NINFER_BLOCK_CONV_GROUP;
  float base[kTaps][8], y[8] = {};
#pragma unroll
  for (int tap = 0; tap < kTaps; tap++) load_floats(base[tap], op.base + tap * op.width + inside);

  wait_for_inputs();
#pragma unroll
  for (int tap = 0; tap < kTaps; tap++) {
    if (tap >= taps) break;
    const Packed<8> x = load_packed<8>(op.x + (row - tap) * op.width + inside);
    const float dynamic = op.dynamic[row * op.dynamic_stride + tap * groups + inside / NINFER_BLOCK_CONV_GROUP];
    const float factor = norm_factor<kWarp>(op.squares, row - tap, op.width, op.eps);
#pragma unroll
    for (int i = 0; i < 8; i++) y[i] += (base[tap][i] + dynamic) * x[i] * factor;
  }
  if (!op.out) {
    write_residual(op.residual, row, op.width, column, y, true);
  } else if (column < op.width) {
    store_narrowed(op.out + row * op.width + column, y);
  }
}

}  // namespace

Task plan(Gpu& gpu, const NinferBlockConv& op) {
  const Kernel kernel(gpu, convolve_block, kThreads);
  return {0, [=](void*) { kernel(dim3(op.batch.row_count, ceil_div(op.width / 8, kThreads)), op); }};
}

}  // namespace ninfer::cuda
