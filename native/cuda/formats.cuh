// The device's layout of a matrix, and one encoder and decoder for each weight format.
//
// A tile is 16 rows by 64 columns, stored as the tensor cores' A operands: lane 4g + t owns, of rows g and g + 8,
// the 8 pairs of columns (8p + 2t, 8p + 2t + 1). A format turns a row's 8 pairs into kWords words, and may add one word
// of group scales to each row. Tiles lie in the order [panel of 128 rows][64 columns][8 tiles], so that any run of a
// panel's columns is one run of bytes. The FP32 row scales follow. Padding is zero.
#pragma once

#include <cuda_fp8.h>

#include "numeric.cuh"

namespace ninfer::cuda {

constexpr int kTileRows = 16;
constexpr int kTileColumns = 64;
constexpr int kTilePairs = 8;
constexpr int kPanelTiles = 8;
constexpr int kPanelRows = kPanelTiles * kTileRows;
constexpr int kColumnPadding = 128;

__device__ __forceinline__ __nv_bfloat162 as_bf16_pair(uint32_t bits) {
  return reinterpret_cast<__nv_bfloat162&>(bits);
}

__device__ __forceinline__ uint32_t multiply_pair(uint32_t pair, __nv_bfloat162 factors) {
  const __nv_bfloat162 product = __hmul2(as_bf16_pair(pair), factors);
  return reinterpret_cast<const uint32_t&>(product);
}

__device__ __forceinline__ uint32_t rotate_right(uint32_t bits, int count) {
  return __funnelshift_r(bits, bits, count);
}

// (bits & mask) | set in one instruction. Left to itself, the compiler spends one on each constant.
__device__ __forceinline__ uint32_t mask_and_set(uint32_t bits, uint32_t mask, uint32_t set) {
  asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(bits) : "r"(mask), "r"(set));
  return bits;
}

// What an encoder reads: 64 columns of a slab's row, of which the first `present` exist.
struct SourceRow {
  const uint8_t* codes;
  const uint8_t* group_scales;
  int present;
};

struct Bf16 {
  static constexpr int kWords = 8;
  static constexpr bool kGroupScales = false;
  static constexpr float kRowScaleFactor = 1;

  __device__ static void encode(uint32_t (&words)[kWords], uint32_t&, const SourceRow& row, int t) {
#pragma unroll
    for (int p = 0; p < kTilePairs; p++) {
      words[p] = 8 * p < row.present ? reinterpret_cast<const uint32_t*>(row.codes)[4 * p + t] : 0;
    }
  }

  __device__ static void decode(uint32_t (&pairs)[kTilePairs], const uint32_t (&words)[kWords], uint32_t) {
#pragma unroll
    for (int p = 0; p < kTilePairs; p++) pairs[p] = words[p];
  }
};

// An E4M3 code with its sign in bit 15 and the rest in bits 10-4 is the BF16 number code * 2^-120, subnormals
// included. A word holds one pair like that, and a second in the bits that remain.
struct Fp8 {
  static constexpr int kWords = 4;
  static constexpr bool kGroupScales = false;
  static constexpr float kRowScaleFactor = 1;

  __device__ static void encode(uint32_t (&words)[kWords], uint32_t&, const SourceRow& row, int t) {
    const auto placed = [&](int p) -> uint32_t {
      if (8 * p >= row.present) return 0;
      const uint32_t codes = row.codes[8 * p + 2 * t] | row.codes[8 * p + 2 * t + 1] << 16;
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

// An E2M1 code with its sign in bit 15 and the rest in bits 8-6 is the BF16 number code * 2^-126. A word holds four
// pairs, placed so that nine shifts and masks free them all. A group scale is kept as unsigned E5M3, which has room
// for E4M3's subnormals; in bits 11-4 under 0x7000 it is the BF16 number scale * 2^106. The product of the two is
// exact, and the row scale makes up for the missing 2^20.
struct Nvfp4 {
  static constexpr int kWords = 2;
  static constexpr bool kGroupScales = true;
  static constexpr float kRowScaleFactor = 0x1p20f;

  __device__ static void encode(uint32_t (&words)[kWords], uint32_t& scales, const SourceRow& row, int t) {
    uint32_t placed[kTilePairs] = {};
    scales = 0;
#pragma unroll
    for (int group = 0; group < 4; group++) {
      // E5M3 has neither a zero nor a sign, so those go into the codes.
      const uint32_t scale = 16 * group < row.present ? row.group_scales[group] : 0;
      if ((scale & 0x7F) == 0) continue;
      const float magnitude = __half2float(__nv_cvt_fp8_to_halfraw(scale & 0x7F, __NV_E4M3));
      const uint32_t e5m3 = (__float_as_uint(magnitude) >> 20) - ((127 - 9) << 3);
      scales |= rotate_right(e5m3 << (4 + group % 2 * 16), group / 2 * -8);
#pragma unroll
      for (int p = 2 * group; p < 2 * group + 2; p++) {
        const uint32_t byte = row.codes[4 * p + t] ^ (scale & 0x80 ? 0x88 : 0);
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

// Calls body(Format{}) with the format that `format` names.
#pragma nv_exec_check_disable
template <class Body>
__host__ __device__ __forceinline__ auto with_format(int format, Body body) {
  if (format == NINFER_NVFP4) return body(Nvfp4{});
  if (format == NINFER_FP8) return body(Fp8{});
  return body(Bf16{});
}

// A tile's bytes: [kWords / 2][32 lanes][row g or g + 8][2 words], then any scales as [8 g][row g or g + 8].
template <class Format>
struct Tile {
  static constexpr int kCodeBytes = kWarp * 2 * Format::kWords * 4;
  static constexpr int kBytes = kCodeBytes + (Format::kGroupScales ? kTileRows * 4 : 0);

  __device__ static int words_offset(int row, int t, int piece) {
    return (piece * kWarp + row % 8 * 4 + t) * 16 + row / 8 * 8;
  }
  __device__ static int scales_offset(int row) { return kCodeBytes + row % 8 * 8 + row / 8 * 4; }

  // The pairs that lane t of a row's four owns.
  __device__ static void decode_row(uint32_t (&pairs)[kTilePairs], const uint8_t* tile, int row, int t) {
    uint32_t words[Format::kWords];
#pragma unroll
    for (int w = 0; w < Format::kWords; w++) {
      words[w] = reinterpret_cast<const uint32_t*>(tile + words_offset(row, t, w / 2))[w % 2];
    }
    Format::decode(pairs, words,
                   Format::kGroupScales ? *reinterpret_cast<const uint32_t*>(tile + scales_offset(row)) : 0);
  }

  // A lane's share of the tile.
  struct Share {
    uint32_t words[2][Format::kWords];
    uint2 scales{};

    __device__ void load(const uint8_t* tile) {
#pragma unroll
      for (int w = 0; w < Format::kWords; w += 2) {
        const uint4 piece = reinterpret_cast<const uint4*>(tile)[w / 2 * kWarp + lane_index()];
        words[0][w] = piece.x, words[0][w + 1] = piece.y, words[1][w] = piece.z, words[1][w + 1] = piece.w;
      }
      if (Format::kGroupScales) scales = *reinterpret_cast<const uint2*>(tile + scales_offset(lane_index() / 4));
    }

    // One A operand for each 16 columns.
    __device__ void decode(uint32_t (&operands)[4][4]) const {
      uint32_t pairs[2][kTilePairs];
      Format::decode(pairs[0], words[0], scales.x);
      Format::decode(pairs[1], words[1], scales.y);
#pragma unroll
      for (int p = 0; p < kTilePairs; p++) {
        operands[p / 2][p % 2 * 2] = pairs[0][p];
        operands[p / 2][p % 2 * 2 + 1] = pairs[1][p];
      }
    }
  };
};

// Where things are in a NinferMatrix.
class MatrixLayout {
 public:
  MatrixLayout() = default;
  explicit MatrixLayout(const NinferMatrix& matrix)
      : data_(static_cast<uint8_t*>(matrix.data)),
        tile_bytes_(with_format(matrix.format, [](auto format) { return Tile<decltype(format)>::kBytes; })),
        panels_(ceil_div(matrix.outputs, kPanelRows)),
        tiles_across_(round_up(matrix.inputs, kColumnPadding) / kTileColumns) {}

  __host__ __device__ int panels() const { return panels_; }
  __host__ __device__ int tiles_across() const { return tiles_across_; }
  __host__ __device__ int64_t tiles_bytes() const {
    return int64_t(panels_) * tiles_across_ * kPanelTiles * tile_bytes_;
  }
  int64_t bytes() const { return tiles_bytes() + panels_ * kPanelRows * sizeof(float); }

  __host__ __device__ uint8_t* tiles() const { return data_; }
  __host__ __device__ float* row_scales() const { return reinterpret_cast<float*>(data_ + tiles_bytes()); }

  __device__ uint8_t* tile(int row, int column) const {
    const int64_t stack = int64_t(row / kPanelRows) * tiles_across_ + column / kTileColumns;
    return data_ + (stack * kPanelTiles + row / kTileRows % kPanelTiles) * tile_bytes_;
  }

 private:
  uint8_t* data_;
  int tile_bytes_;
  int panels_;
  int tiles_across_;
};

}  // namespace ninfer::cuda
