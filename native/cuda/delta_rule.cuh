// What the two forms of the gated delta rule share: where things are, and the gates.
#pragma once

#include "gpu.cuh"
#include "numeric.cuh"

namespace ninfer::cuda {

constexpr int kDeltaHead = NINFER_DELTA_HEAD_SIZE;
constexpr int kEarlierTaps = NINFER_CONV_WIDTH - 1;
constexpr float kL2NormEps = 1e-6f;
constexpr float kQueryScale = 0.08838834764831845f;  // 1 / sqrt(kDeltaHead)

Task plan_chunked_delta_rule(Gpu& gpu, const NinferDeltaRule& op);

struct Gates {
  float log_decay;
  float strength;
};

struct DeltaRule : NinferDeltaRule {
  __host__ __device__ int heads_per_key() const { return value_heads / key_heads; }
  __device__ int channels() const { return (2 * key_heads + value_heads) * kDeltaHead; }

  // Columns of a projected row.
  __device__ int query_column(int key_head) const { return key_head * kDeltaHead; }
  __device__ int key_column(int key_head) const { return (key_heads + key_head) * kDeltaHead; }
  __device__ int value_column(int head) const { return (2 * key_heads + head) * kDeltaHead; }
  __device__ int z_column(int head) const { return channels() + head * kDeltaHead; }

  __device__ const NinferBf16* projected_row(int64_t row) const { return projected + row * projected_stride; }
  __device__ NinferBf16* out_head(int64_t row, int head) const { return out + (row * value_heads + head) * kDeltaHead; }

  __device__ float* head_state(int slot, int head) const {
    return advance_bytes(state, slot * slot_bytes) + head * kDeltaHead * kDeltaHead;
  }

  __device__ NinferBf16* ring_row(int slot, int position) const {
    return advance_bytes(conv_ring, slot * slot_bytes) + position % conv_ring_rows * channels();
  }

  __device__ Gates gates(int row, int head) const {
    const NinferBf16* a = projected_row(row) + z_column(value_heads) + head;
    return {-decay_rate[head] * softplus(widen(a[0]) + dt_bias[head]), sigmoid(widen(a[value_heads]))};
  }
};

}  // namespace ninfer::cuda
