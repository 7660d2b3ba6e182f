// The writer's half of RMSNorm. See NinferNormed.
#pragma once

#include <algorithm>

#include "simd.h"

namespace ninfer::cpu::NINFER_ISA {

inline void write_normed(const NinferResidual& residual, int64_t row, int width) {
  const float* values = residual.values + row * width;
  for (int i = 0; i < width; i += kLanes) {
    store(residual.normed.values + row * width + i, load(values + i) * load(residual.norm_weight + i));
  }
  float* squares = residual.normed.squares + row * squares_per_row(width);
  for (int i = 0; i < width; i += NINFER_SQUARES_SPAN) {
    *squares++ = dot(values + i, values + i, std::min<int>(NINFER_SQUARES_SPAN, width - i));
  }
}

}  // namespace ninfer::cpu::NINFER_ISA
