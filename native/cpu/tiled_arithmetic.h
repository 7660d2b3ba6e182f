// The two ways in which decoded weights meet x: as floats, or as 16-bit integers, which takes far fewer instructions.
//
// prepare() turns a step of a row of x into 32 bits for each column. add() adds the products of two columns to the sum
// of their quarter, and add_scaled() adds that to a total. Their `x` is a tile's prepared part.
#pragma once

#include "tiled_layout.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace ninfer::cpu::NINFER_ISA::tiled {

using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));

struct Columns {
  Floats even, odd;
};

inline Columns split_bf16(Words pairs) { return {Floats(pairs << 16), Floats(pairs & 0xFFFF0000)}; }

// The bits of `mask` from `a`, and the others from `b`.
inline Words merge(uint32_t mask, Words a, Words b) {
#ifdef __AVX512F__
  return Words(_mm512_ternarylogic_epi32(__m512i(b), __m512i(a), _mm512_set1_epi32(mask), 0xD8));
#else
  return (a & mask) | (b & ~mask);
#endif
}

struct FloatingPoint {
  using Sum = Floats;

  static void prepare(const NinferBf16* step, float* prepared) { convert(step, kStepColumns, prepared); }

  static Sum add(Sum sum, Columns weights, const float* x, int pair) {
    sum += weights.even * x[2 * pair];
    return sum + weights.odd * x[2 * pair + 1];
  }

  static Floats add_scaled(Floats total, Sum sum, Floats scale, const float*, int) { return total + sum * scale; }
};

// Whether multiplying pairs and adding them to a sum is one instruction.
inline bool has_vnni() {
#if defined(__AVX512F__)
  return __builtin_cpu_supports("avx512vnni");
#elif defined(__AVX2__)
  return __builtin_cpu_supports("avxvnni");
#else
  return false;
#endif
}

// Each quarter of x counts in a unit of its own, the power of two that gives its largest value 15 bits. What is at
// least 1/128 of that value stays exact, and the rest is off by at most 2^-15 of it. An infinity or a NaN makes the
// unit NaN. The sums are exact, so kVnni changes no result. A tile's prepared part is its pairs, and then the unit of
// each pair.
template <bool kVnni>
struct FixedPoint {
  using Sum = Ints;

  static void prepare(const NinferBf16* step, float* prepared) {
    constexpr int kVectors = ceil_div(kQuarterPairs, kLanes);
    constexpr int kLeastPower = (127 - 110) << 23;  // which keeps the unit and its inverse normal
    constexpr float kRounder = 0x1.8p23f;           // adding it leaves the nearest integer in the low bits
    for (int first = 0; first < kStepColumns / 2; first += kVectors * kLanes) {
      Columns values[kVectors];
      Ints power = Ints{} + kLeastPower;
      const auto raise_power = [&](Ints other) { power = power > other ? power : other; };
      for (int i = 0; i < kVectors; i++) {
        values[i] = split_bf16(load_as<Words>(step + 2 * (first + i * kLanes)));
        raise_power(Ints(values[i].even) & 0x7F800000);
        raise_power(Ints(values[i].odd) & 0x7F800000);
      }
#pragma GCC unroll 4
      for (int distance = 1; distance < kQuarterPairs / kVectors; distance *= 2) {
        raise_power(__builtin_shuffle(power, lane_numbers() ^ distance));
      }
      const Floats inverse = Floats(((2 * 127u + 14) << 23) - Words(power));
      const Floats unit = Floats(power) * 0x1p-14f + (Floats(power) - Floats(power));
      for (int i = 0; i < kVectors; i++) {
        const Words even = Words(values[i].even * inverse + kRounder), odd = Words(values[i].odd * inverse + kRounder);
        float* pairs = prepared + first / kTilePairs * kTileColumns + first % kTilePairs + i * kLanes;
        store(pairs, Floats(merge(0xFFFF, even, odd << 16)));
        store(pairs + kTilePairs, unit);
      }
    }
  }

  static Sum add(Sum sum, Shorts weights, const float* x, int pair) {
    const Ints inputs = Ints{} + load_as<int32_t>(x + pair);
    // In assembly, since the compiler may use VNNI nowhere else.
#if defined(__AVX512F__)
    if constexpr (!kVnni) return sum + Ints(_mm512_madd_epi16(__m512i(weights), __m512i(inputs)));
    asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(inputs));
#elif defined(__AVX2__)
    if constexpr (kVnni) {
      asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(weights), "x"(inputs));
    } else {
      sum += Ints(_mm256_madd_epi16(__m256i(weights), __m256i(inputs)));
      asm("" : "+x"(sum));  // or the compiler reorders the additions until they no longer fit in the registers
    }
#elif defined(__SSE2__)
    sum += Ints(_mm_madd_epi16(__m128i(weights), __m128i(inputs)));
#else
    sum += (Ints(weights) << 16 >> 16) * (inputs << 16 >> 16) + (Ints(weights) >> 16) * (inputs >> 16);
#endif
    return sum;
  }

  static Floats add_scaled(Floats total, Sum sum, Floats scale, const float* x, int quarter) {
    return total + to_floats(Words(sum)) * scale * x[kTilePairs + quarter * kQuarterPairs];
  }

 private:
  static constexpr int kTilePairs = kTileColumns / 2, kQuarterPairs = kTilePairs / 4;
};

}  // namespace ninfer::cpu::NINFER_ISA::tiled
