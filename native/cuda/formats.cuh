// One encoder and decoder for each weight format.
//
// Both work on what one lane of a tensor core's A operands has of one row: 8 pairs of columns (8p + 2t, 8p + 2t + 1)
// out of 64. A format turns those into kBits * 16 bits. NVFP4 adds a word of group scales; formats with a GroupScale
// have theirs applied after decoding. matrix.cuh says where all of that is kept.
#pragma once

#include <cuda_fp8.h>

#include "../common/slabs.h"
#include "numeric.cuh"

namespace ninfer::cuda {

constexpr int kTileColumns = 64;
constexpr int kTilePairs = 8;

__device__ __forceinline__ __nv_bfloat162 as_bf16_pair(uint32_t bits) {
  return reinterpret_cast<__nv_bfloat162&>(bits);
}

__device__ __forceinline__ uint32_t bits_of(__nv_bfloat162 pair) { return reinterpret_cast<const uint32_t&>(pair); }

__device__ __forceinline__ uint32_t multiply_pair(uint32_t pair, __nv_bfloat162 factors) {
  return bits_of(__hmul2(as_bf16_pair(pair), factors));
}

__device__ __forceinline__ uint32_t rotate_right(uint32_t bits, int count) {
  return __funnelshift_r(bits, bits, count);
}

// Picks four of the eight bytes, one for each nibble of `selector`. Bit 3 of a nibble fills its byte with the sign.
__device__ __forceinline__ uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
  return low;
}

// (bits & mask) | set in one instruction. Left to itself, the compiler spends one on each constant.
__device__ __forceinline__ uint32_t mask_and_set(uint32_t bits, uint32_t mask, uint32_t set) {
  asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(bits) : "r"(mask), "r"(set));
  return bits;
}

// What an encoder reads: 64 columns of a slab's row, of which the first `present` exist.
struct SourceRow {
  const NinferSlab& slab;
  int64_t row;
  int column;
  int present = slab.inputs - column;

  __device__ int64_t element() const { return row * slab.inputs + column; }
  __device__ const uint8_t* codes(int bits) const { return static_cast<uint8_t*>(slab.codes) + element() * bits / 8; }
};

// What a format has unless it says otherwise.
template <int kCodeBits>
struct FormatOf {
  static constexpr int kBits = kCodeBits;
  static constexpr int kWords = (kBits + 1) / 2;
  static constexpr bool kScaleWord = false;
  static constexpr float kRowScaleFactor = 1;
  using GroupScale = void;
};

struct Bf16 : FormatOf<16> {
  __device__ static void encode(uint32_t (&words)[kWords], uint32_t&, const SourceRow& row, int t) {
#pragma unroll
    for (int p = 0; p < kTilePairs; p++) {
      words[p] = 8 * p < row.present ? reinterpret_cast<const uint32_t*>(row.codes(kBits))[4 * p + t] : 0;
    }
  }

  __device__ static void decode(uint32_t (&pairs)[kTilePairs], const uint32_t (&words)[kWords], uint32_t) {
#pragma unroll
    for (int p = 0; p < kTilePairs; p++) pairs[p] = words[p];
  }
};

// An E4M3 code with its sign in bit 15 and the rest in bits 10-4 is the BF16 number code * 2^-120, subnormals
// included. A word holds one pair like that, and a second in the bits that remain.
struct Fp8 : FormatOf<8> {
  __device__ static void encode(uint32_t (&words)[kWords], uint32_t&, const SourceRow& row, int t) {
    const auto placed = [&](int p) -> uint32_t {
      if (8 * p >= row.present) return 0;
      const uint32_t codes = row.codes(kBits)[8 * p + 2 * t] | row.codes(kBits)[8 * p + 2 * t + 1] << 16;
      return (codes & 0x00800080) << 8 | (codes & 0x007F007F) << 4;
    };
#pragma unroll
    for (int w = 0; w < kWords; w++) {
      const uint32_t second = placed(2 * w + 1);
      words[w] = placed(2 * w) | (second & 0x80F080F0) >> 4 | (second & 0x07000700) << 4;
    }
  }

  __device__ static void decode(uint32_t (&pairs)[kTilePairs], const uint32_t (&words)[kWords], uint32_t) {
    const __nv_bfloat162 two_to_the_120 = as_bf16_pair(0x7B807B80);
#pragma unroll
    for (int w = 0; w < kWords; w++) {
      const uint32_t word = words[w];
      pairs[2 * w] = multiply_pair(word & 0x87F087F0, two_to_the_120);
      pairs[2 * w + 1] = multiply_pair((word << 4 & 0x80F080F0) | (word >> 4 & 0x07000700), two_to_the_120);
    }
  }
};

struct Fp8Groups : Fp8 {
  using GroupScale = float;
};

// An E2M1 code with its sign in bit 15 and the rest in bits 8-6 is the BF16 number code * 2^-126. A word holds four
// pairs, placed so that nine shifts and masks free them all. A group scale is kept as unsigned E5M3, which has room
// for E4M3's subnormals; in bits 11-4 under 0x7000 it is the BF16 number scale * 2^106. The product of the two is
// exact, and the row scale makes up for the missing 2^20.
struct Nvfp4 : FormatOf<4> {
  static constexpr bool kScaleWord = true;
  static constexpr float kRowScaleFactor = 0x1p20f;

  __device__ static void encode(uint32_t (&words)[kWords], uint32_t& scales, const SourceRow& row, int t) {
    uint32_t placed[kTilePairs] = {};
    scales = 0;
#pragma unroll
    for (int group = 0; group < 4; group++) {
      // E5M3 has neither a zero nor a sign, so those go into the codes.
      const uint32_t scale =
          16 * group < row.present ? static_cast<uint8_t*>(row.slab.group_scales)[row.element() / 16 + group] : 0;
      if ((scale & 0x7F) == 0) continue;
      const float magnitude = __half2float(__nv_cvt_fp8_to_halfraw(scale & 0x7F, __NV_E4M3));
      const uint32_t e5m3 = (__float_as_uint(magnitude) >> 20) - ((127 - 9) << 3);
      scales |= rotate_right(e5m3 << (4 + group % 2 * 16), group / 2 * -8);
#pragma unroll
      for (int p = 2 * group; p < 2 * group + 2; p++) {
        const uint32_t byte = row.codes(kBits)[4 * p + t] ^ (scale & 0x80 ? 0x88 : 0);
        const uint32_t codes = (byte & 0xF) | byte >> 4 << 16;
        placed[p] = (codes & 0x00080008) << 12 | (codes & 0x00070007) << 6;
      }
    }
#pragma unroll
    for (int w = 0; w < kWords; w++) {
      const uint32_t* four = placed + 4 * w;
      words[w] = four[0] | four[1] >> 6 | rotate_right(four[2], -6) | (four[3] & 0x81808180) >> 4 |
                 (four[3] & 0x00400040) << 4;
    }
  }

  __device__ static void decode(uint32_t (&pairs)[kTilePairs], const uint32_t (&words)[kWords], uint32_t scales) {
    constexpr uint32_t kCode = 0x81C081C0;
#pragma unroll
    for (int w = 0; w < kWords; w++) {
      const uint32_t word = words[w];
      const __nv_bfloat162 two_scales = as_bf16_pair(mask_and_set(rotate_right(scales, 8 * w), 0x0FF00FF0, 0x70007000));
      const __nv_bfloat162 first = __low2bfloat162(two_scales), second = __high2bfloat162(two_scales);
      pairs[4 * w] = multiply_pair(word & kCode, first);
      pairs[4 * w + 1] = multiply_pair(word << 6 & kCode, first);
      pairs[4 * w + 2] = multiply_pair(rotate_right(word, 6) & kCode, second);
      pairs[4 * w + 3] = multiply_pair((word << 4 & 0x81808180) | (word >> 4 & 0x00400040), second);
    }
  }
};

// The codes of a lane's first columns follow each other through the low halves of its words, and those of its second
// columns through the high halves. Under 0x4300, a code of up to 7 bits is the BF16 number 128 + code.
template <int kCodeBits>
struct Integer : FormatOf<kCodeBits> {
  using GroupScale = __half;
  using FormatOf<kCodeBits>::kWords;

  __device__ static void encode(uint32_t (&words)[kWords], uint32_t&, const SourceRow& row, int t) {
#pragma unroll
    for (uint32_t& word : words) word = 0;
#pragma unroll
    for (int i = 0; i < 2 * kTilePairs; i++) {
      const int column = i / 2 * 8 + 2 * t + i % 2, bit = i / 2 * kCodeBits;
      const uint32_t code = column < row.present ? integer_code<kCodeBits>(row.slab, row.row, row.column + column) : 0;
      words[bit / 16] |= (code << bit % 16 & 0xFFFF) << i % 2 * 16;
      if (bit % 16 + kCodeBits > 16) words[bit / 16 + 1] |= code >> (16 - bit % 16) << i % 2 * 16;
    }
  }

  // Codes and zeros both come out too large by the same amount.
  __device__ static uint32_t raised(uint32_t codes) {
    if constexpr (kCodeBits < 8) return mask_and_set(codes, low_bits(kCodeBits), 0x43004300);
    // The top bit chooses between subtracting 256 and 128.
    uint32_t top = codes;
    asm("lop3.b32 %0, %0, 0x00800080, %1, 0xAE;" : "+r"(top) : "r"(0x43004300));  // (~top & mask) | set
    return bits_of(__hsub2(as_bf16_pair(mask_and_set(codes, low_bits(7), 0x43004300)), as_bf16_pair(top)));
  }

  // From two zeros that are already under 0x4300. One may be 2^bits.
  __device__ static uint32_t raised_zeros(uint32_t zeros) { return kCodeBits < 8 ? zeros : raised(zeros); }

  __device__ static void decode(uint32_t (&pairs)[kTilePairs], const uint32_t (&words)[kWords], uint32_t) {
#pragma unroll
    for (int p = 0; p < kTilePairs; p++) {
      const int bit = p * kCodeBits, left = 16 - bit % 16;
      uint32_t codes = words[bit / 16] >> bit % 16;
      if (left < kCodeBits) codes = (codes & low_bits(left)) | (words[bit / 16 + 1] << left & ~low_bits(left));
      pairs[p] = raised(codes);
    }
  }

 private:
  __device__ static constexpr uint32_t low_bits(int count) { return ((1u << count) - 1) * 0x00010001; }
};

// Calls body(Format{}) with the format that `format` names.
#pragma nv_exec_check_disable
template <class Body>
__host__ __device__ __forceinline__ auto with_format(int format, Body body) {
  if (format == NINFER_NVFP4) return body(Nvfp4{});
  if (format == NINFER_FP8) return body(Fp8{});
  if (format == NINFER_BF16) return body(Bf16{});
  if (format == NINFER_INT4) return body(Integer<4>{});
  if (format == NINFER_INT5) return body(Integer<5>{});
  if (format == NINFER_INT6) return body(Integer<6>{});
  if (format == NINFER_INT8) return body(Integer<8>{});
  return body(Fp8Groups{});
}

}  // namespace ninfer::cuda
