// Rotary positions, for a warp that holds one head.
#pragma once

#include "numeric.cuh"

namespace ninfer::cuda {

// A pair's sine and cosine. The angle is the FP32 product, as in the models' reference code. It can be 10^5 radians, so
// FP64 takes off the turns.
template <class Op>
__device__ float2 turn_of(const Op& op, const NinferRow& row, int pair) {
  const double half_turns = double(float(rotary_position(op, row, pair)) * op.frequencies[pair]) * M_1_PI;
  float sine, cosine;
  sincospif(float(half_turns - 2 * rint(half_turns / 2)), &sine, &cosine);
  return {sine * op.rotary_scale, cosine * op.rotary_scale};
}

// A lane has kEach neighbouring dimensions. `whole` is the warp's own shared memory.
template <int kEach>
__device__ __forceinline__ void rotate(float (&x)[kEach], const float2* turns, int pairs, float* whole) {
  const int first = lane_index() * kEach;
#pragma unroll
  for (int i = 0; i < kEach; i++) whole[first + i] = x[i];
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kEach; i++) {
    const int j = first + i;
    if (j < pairs) {
      x[i] = x[i] * turns[j].y - whole[j + pairs] * turns[j].x;
    } else if (j < 2 * pairs) {
      x[i] = x[i] * turns[j - pairs].y + whole[j - pairs] * turns[j - pairs].x;
    }
  }
}

}  // namespace ninfer::cuda
