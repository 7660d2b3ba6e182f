// The two ends of a split RMSNorm, for kernels in which a thread has 8 neighbouring columns of a row.
#pragma once

#include "numeric.cuh"

namespace ninfer::cuda {

// What the results of a Normed row are multiplied by, found by kLanes neighbouring lanes. 1 without `squares`.
template <int kLanes>
__device__ __forceinline__ float norm_factor(const float* squares, int64_t row, int width, float eps) {
  if (!squares) return 1;
  const int count = squares_per_row(width);
  float sum = 0;
#pragma unroll 8
  for (int i = lane_index() % kLanes; i < count; i += kLanes) sum += squares[row * count + i];
  return rsqrtf(warp_sum<kLanes>(sum) / width + eps);
}

// Adds y to the residual stream, or replaces that, and prepares the next norm. By whole warps, whose lanes past the
// row's end only take part in the sum.
__device__ __forceinline__ void write_residual(const NinferResidual& residual, int64_t row, int width, int column,
                                               const float (&y)[8], bool add) {
  float x[8] = {};
  if (column < width) {
    float weighted[8];
    if (add) load_floats(x, residual.values + row * width + column);
    load_floats(weighted, residual.norm_weight + column);
#pragma unroll
    for (int i = 0; i < 8; i++) weighted[i] *= x[i] += y[i];
    store_floats(residual.values + row * width + column, x);
    store_narrowed(residual.normed.values + row * width + column, weighted);
  }
  const float squares = warp_sum<NINFER_SQUARES_SPAN / 8>(dot(x, x));
  if (column < width && column % NINFER_SQUARES_SPAN == 0) {
    residual.normed.squares[row * squares_per_row(width) + column / NINFER_SQUARES_SPAN] = squares;
  }
}

}  // namespace ninfer::cuda
