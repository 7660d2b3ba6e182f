// Vectors of the width that this file is being compiled for, and the arithmetic that the kernels share.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <initializer_list>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "../common/arithmetic.h"

namespace ninfer::cpu::NINFER_ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

constexpr int kLineBytes = 64;  // of the caches

// A cast from one of these to another keeps the bits.
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));

template <class Vector>
Vector load_as(const void* source) {
  Vector vector;
  std::memcpy(&vector, source, sizeof vector);
  return vector;
}

// Each byte or pair of bytes in a lane of its own. Compilers do not find the one instruction by themselves.
template <class Narrow>
Words load_widened(const Narrow* source) {
#if defined(__AVX512F__)
  if constexpr (sizeof(Narrow) == 1) return Words(_mm512_maskz_cvtepu8_epi32(0xFFFF, load_as<__m128i>(source)));
  return Words(_mm512_maskz_cvtepu16_epi32(0xFFFF, load_as<__m256i>(source)));
#elif defined(__AVX2__)
  if constexpr (sizeof(Narrow) == 1) return Words(_mm256_cvtepu8_epi32(_mm_loadu_si64(source)));
  return Words(_mm256_cvtepu16_epi32(load_as<__m128i>(source)));
#else
  return Words{source[0], source[1], source[2], source[3]};
#endif
}

inline Words load_widened(const uint32_t* source) { return load_as<Words>(source); }

// One byte of each lane at the top, over zeros, in one instruction where there is one.
inline Words raise_byte(Words words, int index) {
#ifdef __AVX2__
  static constexpr uint32_t kFirstBytes[] = {0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12};
  const Words selectors = (load_as<Words>(kFirstBytes) + index) << 24 | 0x808080;
#endif
#if defined(__AVX512F__)
  return Words(_mm512_shuffle_epi8(__m512i(words), __m512i(selectors)));
#elif defined(__AVX2__)
  return Words(_mm256_shuffle_epi8(__m256i(words), __m256i(selectors)));
#else
  return words << (24 - 8 * index) & 0xFF000000;
#endif
}

inline Floats splat(float value) { return value - Floats{}; }
inline Floats to_floats(Words integers) { return __builtin_convertvector(Ints(integers), Floats); }
inline Floats load(const float* source) { return load_as<Floats>(source); }
inline Floats load(const NinferBf16* source) { return Floats(load_widened(source) << 16); }
inline void store(float* target, Floats values) { std::memcpy(target, &values, sizeof values); }

inline float to_float(NinferBf16 value) { return std::bit_cast<float>(uint32_t(value) << 16); }

// To nearest even. Arithmetic only makes quiet NaNs, which the carry could turn into zeros, so they skip it.
inline NinferBf16 to_bf16(float value) {
  const uint32_t bits = std::bit_cast<uint32_t>(value);
  return (bits + (value == value ? 0x7FFF + (bits >> 16 & 1) : 0)) >> 16;
}

inline void store(NinferBf16* target, Floats values) {
  for (int lane = 0; lane < kLanes; lane++) target[lane] = to_bf16(values[lane]);
}

// `count` is a multiple of 16, here and below.
template <class Source, class Target>
void convert(const Source* source, int count, Target* target) {
  for (int i = 0; i < count; i += kLanes) store(target + i, load(source + i));
}

inline Ints lane_numbers() {
  static constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load_as<Ints>(kNumbers);
}

// Swaps ever smaller blocks across the diagonal.
template <int kBlock = kLanes / 2>
void transpose(Floats (&square)[kLanes]) {
  const Ints lanes = lane_numbers(), in_second = lanes & kBlock;
#pragma GCC unroll 16
  for (int row = 0; row < kLanes; row++) {
    if (row & kBlock) continue;
    const Floats upper = square[row], lower = square[row + kBlock];
    square[row] = __builtin_shuffle(upper, lower, in_second ? lanes - kBlock + kLanes : lanes);
    square[row + kBlock] = __builtin_shuffle(upper, lower, in_second ? lanes + kLanes : lanes + kBlock);
  }
  if constexpr (kBlock > 1) transpose<kBlock / 2>(square);
}

inline Floats max(Floats a, Floats b) { return a > b ? a : b; }

inline float max_lanes(Floats values) {
  for (int distance = 1; distance < kLanes; distance *= 2) {
    values = max(values, __builtin_shuffle(values, lane_numbers() ^ distance));
  }
  return values[0];
}

inline float sum_lanes(Floats values) {
  using Four = float __attribute__((vector_size(16)));
  Four sums{};
  for (int lane = 0; lane < kLanes; lane += 4) sums += load_as<Four>(reinterpret_cast<const float*>(&values) + lane);
  return (sums[0] + sums[2]) + (sums[1] + sums[3]);
}

inline float dot(const float* a, const float* b, int count) {
  Floats sums{};
  for (int i = 0; i < count; i += kLanes) sums += load(a + i) * load(b + i);
  return sum_lanes(sums);
}

// Within 3e-7 of e^x. It is 0 below -87, and stops growing at 88.
inline Floats exp(Floats x) {
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  const Floats bounded = x > 88.f ? splat(88.f) : x;
  const Floats rounded = bounded * 1.44269504f + kRounder;
  const Floats twos = rounded - kRounder;
  const Floats rest = bounded - twos * 0.693359375f + twos * 2.12194440e-4f;
  Floats series = splat(1.f / 720);
  for (const float term : {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f}) series = series * rest + term;
  const Floats power = Floats((Words(rounded) + 127) << 23);
  return x < -87.f ? Floats{} : series * power;
}

inline Floats sigmoid(Floats x) { return 1.f / (1.f + exp(-x)); }
inline Floats silu(Floats x) { return x * sigmoid(x); }

inline void rms_normalise(float* values, const float* weight, int count, float eps) {
  const float factor = 1.f / std::sqrt(dot(values, values, count) / count + eps);
  for (int i = 0; i < count; i += kLanes) store(values + i, load(values + i) * factor * load(weight + i));
}

}  // namespace ninfer::cpu::NINFER_ISA
