// Floating-point formats of fewer than 32 bits, to and from floats.
#pragma once

#include "simd.h"

namespace ninfer::cpu::NINFER_ISA {

inline Floats clamp_magnitude(Floats values, float largest) {
  return -max(-max(values, splat(-largest)), splat(-largest));
}

// A small floating-point format without infinities.
template <int kExponentBits, int kMantissaBits, int kLargestValue>
struct Minifloat {
  static constexpr float kLargest = kLargestValue;

  // To nearest even, saturating.
  static Words encode(Floats values) {
    constexpr int kDropped = 23 - kMantissaBits;
    constexpr uint32_t kSmallestNormal = (129 - (1 << (kExponentBits - 1))) << 23;
    const Floats unbounded = Floats(Words(values) & 0x7FFFFFFF);
    const Floats magnitudes = unbounded < kLargest ? unbounded : splat(kLargest);
    // Adding a number whose last place is the format's step at this magnitude leaves the rounded count of steps.
    const Words binades = Words(max(magnitudes, splat(std::bit_cast<float>(kSmallestNormal)))) & 0x7F800000;
    const Words rounders = binades + (kDropped << 23);
    const Words steps = Words(magnitudes + Floats(rounders)) - rounders;
    return (steps + ((binades - kSmallestNormal) >> kDropped)) | Words(values) >> 31 << (kExponentBits + kMantissaBits);
  }
};

using E4m3 = Minifloat<4, 3, 448>;
using E2m1 = Minifloat<2, 1, 6>;
using Fp16 = Minifloat<5, 10, 65504>;

// From the top byte of each lane. Its fields, moved into a float's, give the value / 2^120, subnormals included.
inline Floats decode_e4m3(Words top_bytes) { return Floats(Words(Ints(top_bytes) >> 4) & 0x87F00000) * 0x1p120f; }

// A nibble at the bottom of each lane, the low one of a byte first. The bits above it are not cleared.
inline Words load_nibbles(const uint8_t* source) {
  uint32_t words[2] = {};
  std::memcpy(words, source, kLanes / 2);
  return (lane_numbers() < 8 ? Words{} + words[0] : Words{} + words[1]) >> Words(lane_numbers() % 8 * 4);
}

// From the low nibble of each lane.
inline Floats decode_e2m1(Words codes) {
  static constexpr float kValues[] = {0, .5, 1, 1.5, 2, 3, 4, 6, -0., -.5, -1, -1.5, -2, -3, -4, -6};
  // A shuffle ignores the index bits that it has no use for.
  if constexpr (kLanes == 16) {
    return __builtin_shuffle(load(kValues), codes);
  } else if constexpr (kLanes == 8) {
    // The low three bits pick the magnitude. They also come along with the sign bit, so the table cancels them.
    static constexpr uint32_t kIndices[] = {0, 1, 2, 3, 4, 5, 6, 7};
    const Words table = load_as<Words>(kValues) ^ load_as<Words>(kIndices) << 28;
    return Floats(__builtin_shuffle(table, codes) ^ codes << 28);
  } else {
    Floats values;
    for (int lane = 0; lane < kLanes; lane++) values[lane] = kValues[codes[lane] & 15];
    return values;
  }
}

// From the low half of each lane. Subnormal floats are slow on many CPUs, so it goes round them.
inline Floats decode_fp16(Words codes) {
  const Words fields = (codes & 0x7FFF) << 13;
  const Floats subnormal = Floats(fields + (113 << 23)) - 0x1p-14f, normal = Floats(fields + (112 << 23));
  return Floats(Words(Ints(fields) < 1 << 23 ? subnormal : normal) | codes >> 15 << 31);
}

inline Floats load_fp16(const uint16_t* source) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xFFFF, load_as<__m256i>(source));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(load_as<__m128i>(source));
#else
  return decode_fp16(load_widened(source));
#endif
}

// To nearest even, saturating.
inline Words encode_bf16(Floats values) {
  const Words bits = Words(clamp_magnitude(values, 0x1.FEp127f));
  return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

// The low bits of each lane.
template <class Narrow>
void store_narrowed(Narrow* target, Words codes) {
  for (int lane = 0; lane < kLanes; lane++) target[lane] = Narrow(codes[lane]);
}

}  // namespace ninfer::cpu::NINFER_ISA
