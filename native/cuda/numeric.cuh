// BF16 conversions, activations, and reductions over a warp or a block.
#pragma once

#include <cuda_bf16.h>

#include <tuple>

#include "../common/arithmetic.h"

namespace ninfer::cuda {

constexpr int kWarp = 32;
constexpr uint32_t kAllLanes = 0xFFFFFFFF;

__device__ __forceinline__ int lane_index() { return threadIdx.x % kWarp; }
__device__ __forceinline__ int warp_index() { return threadIdx.x / kWarp; }

__device__ __forceinline__ float widen(NinferBf16 value) { return __uint_as_float(uint32_t(value) << 16); }
__device__ __forceinline__ NinferBf16 narrow(float value) { return __bfloat16_as_ushort(__float2bfloat16_rn(value)); }

// A pair is two BF16 values in one register, the first in the low half.
__device__ __forceinline__ float first_of(uint32_t pair) { return __uint_as_float(pair << 16); }
__device__ __forceinline__ float second_of(uint32_t pair) { return __uint_as_float(pair & 0xFFFF0000); }

__device__ __forceinline__ uint32_t make_pair(float first, float second) {
  const __nv_bfloat162 pair = __floats2bfloat162_rn(first, second);
  return reinterpret_cast<const uint32_t&>(pair);
}

// kCount BF16 values that move in one access.
template <int kCount>
struct alignas(2 * kCount) Packed {
  uint32_t pairs[kCount / 2];

  __device__ float operator[](int i) const { return i % 2 ? second_of(pairs[i / 2]) : first_of(pairs[i / 2]); }
};

template <int kCount>
__device__ __forceinline__ Packed<kCount> load_packed(const NinferBf16* source) {
  return *reinterpret_cast<const Packed<kCount>*>(source);
}

template <int kCount>
__device__ __forceinline__ void store_narrowed(NinferBf16* target, const float (&values)[kCount]) {
  Packed<kCount> packed;
#pragma unroll
  for (int i = 0; i < kCount / 2; i++) packed.pairs[i] = make_pair(values[2 * i], values[2 * i + 1]);
  *reinterpret_cast<Packed<kCount>*>(target) = packed;
}

// The type that moves kBytes in one access.
template <int kBytes>
using Unsigned = std::tuple_element_t<(kBytes > 1) + (kBytes > 2) + (kBytes > 4) + (kBytes > 8),
                                      std::tuple<uint8_t, uint16_t, uint32_t, unsigned long long, uint4>>;

// kCount is 2 or a multiple of 4.
template <int kCount>
__device__ __forceinline__ void load_floats(float (&values)[kCount], const float* source) {
  if constexpr (kCount == 2) {
    const float2 two = *reinterpret_cast<const float2*>(source);
    values[0] = two.x, values[1] = two.y;
  }
#pragma unroll
  for (int i = 0; i + 3 < kCount; i += 4) {
    const float4 four = *reinterpret_cast<const float4*>(source + i);
    values[i] = four.x, values[i + 1] = four.y, values[i + 2] = four.z, values[i + 3] = four.w;
  }
}

template <int kCount>
__device__ __forceinline__ void store_floats(float* target, const float (&values)[kCount]) {
  if constexpr (kCount == 2) *reinterpret_cast<float2*>(target) = {values[0], values[1]};
#pragma unroll
  for (int i = 0; i + 3 < kCount; i += 4) {
    *reinterpret_cast<float4*>(target + i) = {values[i], values[i + 1], values[i + 2], values[i + 3]};
  }
}

template <int kCount>
__device__ __forceinline__ float dot(const float (&a)[kCount], const float (&b)[kCount]) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kCount; i++) sum = fmaf(a[i], b[i], sum);
  return sum;
}

// The sums of two neighbouring 16 x 8 products, as the A operand of the next product.
__device__ __forceinline__ void as_operand(uint32_t (&a)[4], const float (&left)[4], const float (&right)[4]) {
  a[0] = make_pair(left[0], left[1]);
  a[1] = make_pair(left[2], left[3]);
  a[2] = make_pair(right[0], right[1]);
  a[3] = make_pair(right[2], right[3]);
}

// Where a row's 16-byte chunk is kept in shared memory, so that one column of 8 rows covers every bank.
__device__ __forceinline__ int swizzled_chunk(int row, int chunk) { return chunk ^ (row % 8); }

// One instruction, where exp2f() spends three more on subnormal results.
__device__ __forceinline__ float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float sigmoid(float x) { return __fdividef(1.f, 1.f + __expf(-x)); }
__device__ __forceinline__ float silu(float x) { return x * sigmoid(x); }

// Every lane gets the result for its group of kLanes lanes, which are kStride apart.
template <int kLanes = kWarp, int kStride = 1, class T>
__device__ __forceinline__ T warp_sum(T value) {
#pragma unroll
  for (int distance = kStride; distance < kLanes * kStride; distance *= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

template <int kLanes = kWarp, class T>
__device__ __forceinline__ T warp_max(T value) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2)
    value = max(value, __shfl_xor_sync(kAllLanes, value, distance));
  return value;
}

// Every thread of a block of kThreads gets reduce(the warps' results), where `reduce` works on a warp.
template <int kThreads, class T, class Reduce>
__device__ __forceinline__ T block_reduce(T value, T neutral, Reduce reduce) {
  __shared__ T by_warp[kThreads / kWarp];
  value = reduce(value);
  if (lane_index() == 0) by_warp[warp_index()] = value;
  __syncthreads();
  value = lane_index() < kThreads / kWarp ? by_warp[lane_index()] : neutral;
  __syncthreads();
  return reduce(value);
}

template <int kThreads, class T>
__device__ __forceinline__ T block_sum(T value) {
  return block_reduce<kThreads>(value, T(0), [](T part) { return warp_sum(part); });
}

template <int kThreads, class T>
__device__ __forceinline__ T block_max(T value) {
  return block_reduce<kThreads>(value, value, [](T part) { return warp_max(part); });
}

// The sum over this lane and those before it.
template <class T>
__device__ __forceinline__ T warp_running_sum(T value) {
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const T earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value += earlier;
  }
  return value;
}

// The sums over the block's earlier threads, and over all. A barrier must come between two calls.
template <int kThreads>
__device__ __forceinline__ int2 sum_before(int2 value, int2& total) {
  __shared__ int2 by_warp[kThreads / kWarp];
  const int2 running{warp_running_sum(value.x), warp_running_sum(value.y)};
  if (lane_index() == kWarp - 1) by_warp[warp_index()] = running;
  __syncthreads();
  const int2 other = lane_index() < kThreads / kWarp ? by_warp[lane_index()] : int2{};
  const bool earlier = lane_index() < warp_index();
  total = {__reduce_add_sync(kAllLanes, other.x), __reduce_add_sync(kAllLanes, other.y)};
  return {__reduce_add_sync(kAllLanes, earlier ? other.x : 0) + running.x - value.x,
          __reduce_add_sync(kAllLanes, earlier ? other.y : 0) + running.y - value.y};
}

}  // namespace ninfer::cuda
