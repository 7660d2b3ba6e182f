// RMSNorm of a residual: in two halves, as in NinferNormed, or whole.
#pragma once

#include <algorithm>
#include <numeric>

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

// What completes the norm of a row, or 1 if there are no squares.
inline float norm_factor(const float* squares, int64_t row, int width, float eps) {
  if (!squares) return 1.f;
  const int spans = squares_per_row(width);
  return 1.f / std::sqrt(std::accumulate(squares + row * spans, squares + (row + 1) * spans, 0.f) / width + eps);
}

void write_whole_norm(const float* values, const float* weight, int width, float eps, auto* out) {
  const float factor = 1.f / std::sqrt(dot(values, values, width) / width + eps);
  for (int i = 0; i < width; i += kLanes) store(out + i, load(values + i) * factor * load(weight + i));
}

}  // namespace ninfer::cpu::NINFER_ISA
