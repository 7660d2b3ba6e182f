// An encoder and a decoder for each quantized NinferKvFormat, and the transform that spreads a vector first.
//
// A decoder turns 8 codes into 4 BF16 pairs. As with the weights in formats.cuh, a float code becomes a tiny BF16
// number by moving its bits, and one exact product applies the scale. BF16 has no room for all of the factor that this
// needs, so those formats come out 2^32 too small, and the kernel makes up for it in FP32.
#pragma once

#include <cuda_fp4.h>

#include "../common/kv_formats.h"
#include "formats.cuh"

namespace ninfer::cuda {

struct KvInt8 {
  static constexpr int kFormat = NINFER_KV_INT8;
  using Scale = uint16_t;

  __device__ static Scale scale_for(float largest) {
    return __half_as_ushort(__float2half_rn(fminf(largest / 127, 65504)));
  }
  __device__ static float value_of(Scale scale) { return __half2float(__ushort_as_half(scale)); }
  __device__ static uint32_t encode(float x) { return __float2int_rn(fminf(fmaxf(x, -127), 127)) & 0xFF; }

  __device__ static uint32_t factor(Scale scale) { return __float_as_uint(value_of(scale)); }

  // A code plus 128, as the second byte of the FP32 number 2^15, adds itself to that.
  __device__ static void decode(uint32_t (&pairs)[4], uint2 codes, uint32_t factor) {
    const float scale = __uint_as_float(factor), offset = -(0x1p15f + 128) * scale;
    const auto element = [&](int i) {
      const uint32_t raised = (i < 4 ? codes.x : codes.y) ^ 0x80808080;
      return fmaf(__uint_as_float(pick_bytes(raised, 0x47000000, 0x7404 + i % 4 * 0x10)), scale, offset);
    };
#pragma unroll
    for (int p = 0; p < 4; p++) pairs[p] = make_pair(element(2 * p), element(2 * p + 1));
  }
};

struct KvFp8 {
  static constexpr int kFormat = NINFER_KV_FP8;
  using Scale = uint8_t;

  __device__ static Scale scale_for(float largest) {
    const int rounded_up = (__float_as_uint(largest / 448) + 0x7FFFFF) >> 23;
    return min(max(rounded_up, 127 + kLeastKvExponent), 127 + kMostKvExponent);
  }
  __device__ static float value_of(Scale scale) { return __uint_as_float(uint32_t(scale) << 23); }
  __device__ static uint32_t encode(float x) { return __nv_cvt_float_to_fp8(x, __NV_SATFINITE, __NV_E4M3); }

  __device__ static uint32_t factor(Scale scale) { return (scale + 120u - 32) * 0x00800080; }

  __device__ static void decode(uint32_t (&pairs)[4], uint2 codes, uint32_t factor) {
#pragma unroll
    for (int p = 0; p < 4; p++) {
      const uint32_t sign_extended = pick_bytes(p < 2 ? codes.x : codes.y, 0, p % 2 ? 0xB3A2 : 0x9180);
      pairs[p] = multiply_pair(sign_extended << 4 & 0x87F087F0, as_bf16_pair(factor));
    }
  }
};

struct KvNvfp4 {
  static constexpr int kFormat = NINFER_KV_NVFP4;
  using Scale = uint8_t;

  __device__ static Scale scale_for(float largest) { return KvFp8::encode(fmaxf(largest / 6, 0x1p-9f)); }
  __device__ static float value_of(Scale scale) { return __uint_as_float(uint32_t(scale) << 20) * 0x1p120f; }
  __device__ static uint32_t encode(float x) { return __nv_cvt_float_to_fp4(x, __NV_E2M1, cudaRoundNearest) & 0xF; }

  // The scale's own bits lack 2^120, and the codes' 2^(126 - 32).
  __device__ static uint32_t factor(Scale scale) {
    const __nv_bfloat162 two_to_the_107 = as_bf16_pair(0x75007500);
    return multiply_pair(multiply_pair(scale * 0x00100010u, two_to_the_107), two_to_the_107);
  }

  // One product copies a nibble to the places of both the magnitude and the sign.
  __device__ static void decode(uint32_t (&pairs)[4], uint2 codes, uint32_t factor) {
    const uint32_t even = codes.x & 0x0F0F0F0F, odd = codes.x >> 4 & 0x0F0F0F0F;
#pragma unroll
    for (int p = 0; p < 4; p++) {
      const uint32_t nibbles = pick_bytes(even, odd, 0x8480 + p * 0x0101);
      pairs[p] = multiply_pair(nibbles * 0x1040 & 0x81C081C0, as_bf16_pair(factor));
    }
  }
};

// What decoded elements must still be multiplied by.
__device__ __forceinline__ float missing_factor(int format) {
  return format == NINFER_KV_FP8 || format == NINFER_KV_NVFP4 ? 0x1p32f : 1;
}

// Calls body(Format{}) with the quantized format that `format` names.
template <class Body>
__device__ __forceinline__ void with_kv_format(int format, Body body) {
  if (format == NINFER_KV_FP8) return body(KvFp8{});
  if (format == NINFER_KV_INT8) return body(KvInt8{});
  return body(KvNvfp4{});
}

// ---- By a warp whose lanes each have kEach consecutive elements of one vector ----

template <int kEach>
__device__ __forceinline__ void hadamard(float (&x)[kEach]) {
#pragma unroll
  for (int distance = 1; distance < kEach; distance *= 2) {
#pragma unroll
    for (int i = 0; i < kEach; i++) {
      if (i & distance) continue;
      const float a = x[i], b = x[i + distance];
      x[i] = a + b, x[i + distance] = a - b;
    }
  }
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const float sign = lane_index() & distance ? -1 : 1;
#pragma unroll
    for (float& own : x) own = fmaf(sign, own, __shfl_xor_sync(kAllLanes, own, distance));
  }
}

template <int kEach>
__device__ __forceinline__ void apply_signs_and_norm(float (&x)[kEach]) {
  const float norm = 1 / sqrtf(kEach * kWarp);
#pragma unroll
  for (int i = 0; i < kEach; i++) x[i] *= negated_before_spreading(lane_index() * kEach + i) ? -norm : norm;
}

template <int kEach>
__device__ __forceinline__ void spread(float (&x)[kEach]) {
  apply_signs_and_norm(x);
  hadamard(x);
}

template <int kEach>
__device__ __forceinline__ void bring_back(float (&x)[kEach]) {
  hadamard(x);
  apply_signs_and_norm(x);
}

// Writes one token's vector into a head's keys or values.
template <class Format, int kEach>
__device__ __forceinline__ void store_quantized(uint8_t* block, int token, const float (&x)[kEach]) {
  constexpr int kHeadSize = kEach * kWarp, kBits = kv_code_bits(Format::kFormat);
  constexpr int kGroupLanes = kv_group(Format::kFormat, kHeadSize) / kEach;
  float largest = 0;
#pragma unroll
  for (const float element : x) largest = fmaxf(largest, fabsf(element));
  const typename Format::Scale scale = Format::scale_for(warp_max<kGroupLanes>(largest));
  const float step = Format::value_of(scale);

  uint64_t codes = 0;
#pragma unroll
  for (int i = 0; i < kEach; i++) codes |= uint64_t(Format::encode(step > 0 ? x[i] / step : 0)) << i * kBits;
  using Codes = Unsigned<kEach * kBits / 8>;
  reinterpret_cast<Codes*>(block)[token * kWarp + lane_index()] = Codes(codes);
  if (lane_index() % kGroupLanes) return;
  auto* scales = reinterpret_cast<typename Format::Scale*>(block + kv_codes_bytes(Format::kFormat, kHeadSize));
  scales[lane_index() / kGroupLanes * NINFER_PAGE_TOKENS + token] = scale;
}

}  // namespace ninfer::cuda
