// Rotary positions, as NinferAttention describes them.
#pragma once

#include "simd.h"

namespace ninfer::cpu::NINFER_ISA {

constexpr int kLargestHead = 256;

// The turn of each rotary pair at one position.
class Rotation {
 public:
  Rotation(const auto& op, const NinferRow& row) : pairs_(op.rotary_pairs) {
    for (int j = 0; j < pairs_; j++) {
      const float angle = float(rotary_position(op, row, j)) * op.frequencies[j];
      cosines_[j] = op.rotary_scale * std::cos(angle);
      sines_[j] = op.rotary_scale * std::sin(angle);
    }
  }

  void turn(float* head) const {
    for (int j = 0; j < pairs_; j++) {
      const float low = head[j], high = head[j + pairs_];
      head[j] = low * cosines_[j] - high * sines_[j];
      head[j + pairs_] = high * cosines_[j] + low * sines_[j];
    }
  }

 private:
  float cosines_[kLargestHead / 2], sines_[kLargestHead / 2];
  int pairs_;
};

}  // namespace ninfer::cpu::NINFER_ISA
