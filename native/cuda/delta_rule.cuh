// What the two forms of the gated delta rule share: where things are, and the gates.
#pragma once

#include <cuda_fp16.h>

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

// A head's state as its slot keeps it. `each` calls its argument with every (float (&)[kCount], index of the first of
// those elements) that the thread owns. A step needs a state only once, so it is the first to leave L2.
class StoredState {
 public:
  __device__ StoredState(void* memory, int format) : memory_(memory), format_(format) {}

  template <class Each>
  __device__ __forceinline__ void load(Each each) const {
    if (format_ == NINFER_STATE_FP32) {
      return each([&](auto& values, int at) { load_once(values, static_cast<const float*>(memory_) + at); });
    }
    each([&]<int kCount>(float (&values)[kCount], int at) {
      Packed<kCount> packed;
      load_once(packed, static_cast<const uint16_t*>(memory_) + at);
#pragma unroll
      for (int i = 0; i < kCount; i++) {
        const float as_fp16 = __half2float(__ushort_as_half(packed.pairs[i / 2] >> i % 2 * 16));
        values[i] = format_ == NINFER_STATE_FP16 ? as_fp16 : packed[i];
      }
    });
  }

  template <class Each>
  __device__ __forceinline__ void store(Each each) const {
    if (format_ == NINFER_STATE_FP32) {
      return each([&](auto& values, int at) { store_once(static_cast<float*>(memory_) + at, values); });
    }
    each([&]<int kCount>(float (&values)[kCount], int at) {
      Packed<kCount> packed;
#pragma unroll
      for (int i = 0; i < kCount; i += 2) packed.pairs[i / 2] = narrowed(values[i], values[i + 1]);
      store_once(static_cast<uint16_t*>(memory_) + at, packed);
    });
  }

 private:
  template <class T>
  __device__ __forceinline__ static void load_once(T& value, const void* source) {
    const auto bits = __ldcs(static_cast<const Unsigned<sizeof value>*>(source));
    memcpy(&value, &bits, sizeof value);
  }

  template <class T>
  __device__ __forceinline__ static void store_once(void* target, const T& value) {
    Unsigned<sizeof value> bits;
    memcpy(&bits, &value, sizeof value);
    __stcs(static_cast<decltype(bits)*>(target), bits);
  }

  __device__ uint32_t narrowed(float first, float second) const {
    uint32_t fp16, bf16;
    asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(fp16) : "f"(second), "f"(first));
    asm("cvt.rn.satfinite.bf16x2.f32 %0, %1, %2;" : "=r"(bf16) : "f"(second), "f"(first));
    return format_ == NINFER_STATE_FP16 ? fp16 : bf16;
  }

  void* memory_;
  int format_;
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

  __device__ StoredState head_state(int slot, int head) const {
    const int head_bytes = kDeltaHead * kDeltaHead * (state_format == NINFER_STATE_FP32 ? 4 : 2);
    return {advance_bytes(state, slot * slot_bytes + head * head_bytes), state_format};
  }

  __device__ NinferBf16* ring_row(int slot, int position) const {
    return advance_bytes(conv_ring, slot * slot_bytes) + position % conv_ring_rows * channels();
  }

  __device__ float output_gate(float z) const { return (sigmoid_gate ? 1 : z) * sigmoid(z); }

  __device__ Gates gates(int row, int head) const {
    const NinferBf16* a = projected_row(row) + z_column(value_heads) + head;
    return {-decay_rate[head] * softplus(widen(a[0]) + dt_bias[head]), sigmoid(widen(a[value_heads]))};
  }
};

}  // namespace ninfer::cuda
