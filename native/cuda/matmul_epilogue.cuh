// The epilogues of the streaming matmul, applied to the sums where the tensor cores left them.
//
// A warp has 16 outputs of a panel. In each group of 8 rows of x, sums[i] of lane 4g + t belongs to output
// g + 8 * (i / 2) and row 2t + i % 2.
#pragma once

#include "matmul.cuh"
#include "ptx.cuh"

namespace ninfer::cuda {

static_assert(kPanelRows == NINFER_SQUARES_SPAN && kTileRows == 2 * NINFER_INTERLEAVE_ROWS);

template <int kGroups>
struct EpilogueMemory {
  float norm_factors[kGroups * 8];
  float squares[kPanelTiles][kGroups * 8];
};

// Made and applied by all the multiplying warps of a block together.
template <int kGroups>
class PanelEpilogue {
 public:
  // Only loads, so that their latency passes while the caller waits for other blocks' sums.
  __device__ PanelEpilogue(const NinferMatmul& op, const float* row_scales, int outputs, int first_column, int panel)
      : op_(op),
        outputs_(outputs),
        first_column_(first_column),
        output_(panel * kPanelRows + warp_index() * kTileRows + lane_index() / 4),
        row_(pinned(lane_index() % 4 * 2)),
        scales_{row_scales[output_], row_scales[output_ + 8]} {
    if (op.epilogue != NINFER_ADD_RESIDUAL || output_ >= outputs) return;
    norm_weights_[0] = op.residual.norm_weight[output_];
    norm_weights_[1] = op.residual.norm_weight[output_ + 8];
    for_each_sum([&](int group, int i, int row, int output) {
      residual_[group][i] = op.residual.values[row * outputs + output];
    });
  }

  __device__ void apply(float (&sums)[kGroups][4], EpilogueMemory<kGroups>& memory) const {
    for_each_sum([&](int group, int i, int row, int) { sums[group][i] *= scales_[i / 2] * memory.norm_factors[row]; });
    if (op_.epilogue == NINFER_ADD_RESIDUAL) return add_residual(sums, memory);
    for_each_sum([&](int group, int i, int row, int output) {
      const int64_t row_start = int64_t(row) * op_.out_stride + first_column_;
      if (op_.epilogue == NINFER_STORE_FP32) {
        static_cast<float*>(op_.out)[row_start + output] = sums[group][i];
      } else if (op_.epilogue == NINFER_STORE_BF16) {
        static_cast<NinferBf16*>(op_.out)[row_start + output] = narrow(sums[group][i]);
      } else if (i < 2) {
        const int column = output / kTileRows * 8 + output % 8;
        static_cast<NinferBf16*>(op_.out)[row_start + column] = narrow(silu(sums[group][i]) * sums[group][i % 2 + 2]);
      }
    });
  }

 private:
  // Stops the compiler from working out every address ahead of the main loop, which has no registers to keep them in.
  __device__ static int pinned(int value) {
    asm volatile("" : "+r"(value));
    return value;
  }

  // Skips what lies outside the matrix or the batch.
  template <class Body>
  __device__ __forceinline__ void for_each_sum(Body body) const {
#pragma unroll
    for (int group = 0; group < kGroups; group++) {
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const int row = row_ + group * 8 + i % 2, output = output_ + i / 2 * 8;
        if (row < op_.rows && output < outputs_) body(group, i, row, output);
      }
    }
  }

  __device__ void add_residual(const float (&sums)[kGroups][4], EpilogueMemory<kGroups>& memory) const {
    const NinferResidual& residual = op_.residual;
    float squares[kGroups][2] = {};
    for_each_sum([&](int group, int i, int row, int output) {
      const float x = residual_[group][i] + sums[group][i];
      residual.values[row * outputs_ + output] = x;
      residual.normed.values[row * outputs_ + output] = narrow(x * norm_weights_[i / 2]);
      squares[group][i % 2] += x * x;
    });
#pragma unroll
    for (int i = 0; i < 2 * kGroups; i++) {
      const float sum = warp_sum<8, 4>(squares[i / 2][i % 2]);
      if (lane_index() < 4) memory.squares[warp_index()][i / 2 * 8 + lane_index() * 2 + i % 2] = sum;
    }
    sync_first_threads<kPanelTiles * kWarp>();
    if (const int row = threadIdx.x; row < op_.rows) {
      float sum = 0;
#pragma unroll
      for (int warp = 0; warp < kPanelTiles; warp++) sum += memory.squares[warp][row];
      residual.normed.squares[row * squares_per_row(outputs_) + output_ / kPanelRows] = sum;
    }
    sync_first_threads<kPanelTiles * kWarp>();
  }

  const NinferMatmul& op_;
  int outputs_;
  int first_column_;
  int output_;
  int row_;
  float scales_[2];
  float norm_weights_[2];
  float residual_[kGroups][4];
};

}  // namespace ninfer::cuda
