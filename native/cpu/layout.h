// How the CPU holds a matrix, whatever the instruction set.
//
// A matrix is a list of panels of 32 rows. A panel is its row scales, then its runs of columns. A run is one group, led
// by its scales and any zeros, or in the formats that have no such groups, 128 columns. It has a block for every 16
// columns. A block keeps the checkpoint's 32-bit words of codes, transposed, so that a vector holds the same columns
// of adjacent rows. The matmul therefore reads one stream from front to back and never adds across lanes.
#pragma once

#include <algorithm>
#include <cstdint>

#include "../common/arithmetic.h"

namespace ninfer::cpu {

constexpr int kPanelRows = 32;
constexpr int kBlockColumns = 16;
constexpr int kLongestRun = 128;

struct Bf16Block {
  uint32_t words[8][kPanelRows];
};

struct Fp8Block {
  uint32_t words[4][kPanelRows];
};

struct Nvfp4Block {
  uint32_t words[2][kPanelRows];
  uint8_t group_scales[kPanelRows];
};

struct Fp8GroupsBlock : Fp8Block {
  using Scale = float;
};

// Codes are in two's complement. `words` has their top 4 or 8 bits, and `last_bits` any others.
template <int kCodeBits>
struct IntegerBlock {
  using Scale = uint16_t;  // FP16
  static constexpr int kBits = kCodeBits, kWordBits = kBits == 8 ? 8 : 4, kLastBits = kBits - kWordBits;

  uint32_t words[kBlockColumns * kWordBits / 32][kPanelRows];
};

template <int kBits, class LastBits>
struct SplitBlock : IntegerBlock<kBits> {
  LastBits last_bits[kPanelRows];
};

// A block's worth of codes as in NINFER_BY_ROWS.
template <int kBits>
struct JoinedCodes {
  static constexpr int kLowBits = IntegerBlock<kBits>::kWordBits, kHighBits = kBits - kLowBits;

  explicit JoinedCodes(const uint32_t (&codes)[kBlockColumns]) {
    for (int i = 0; i < kBlockColumns; i++) {
      words[i * kLowBits / 32] |= (codes[i] & ((1 << kLowBits) - 1)) << i * kLowBits % 32;
      if constexpr (kHighBits > 0) high_bits |= codes[i] >> kLowBits << i * kHighBits;
    }
  }

  uint32_t words[kBlockColumns * kLowBits / 32] = {};
  uint32_t high_bits = 0;
};

template <class Block>
concept Grouped = requires { typename Block::Scale; };

template <class Block>
concept Integer = requires { Block::kBits; };

// Returns body.operator()<Block>() for the format's block.
template <class Body>
auto with_block_type(int format, Body body) {
  if (format == NINFER_BF16) return body.template operator()<Bf16Block>();
  if (format == NINFER_FP8) return body.template operator()<Fp8Block>();
  if (format == NINFER_NVFP4) return body.template operator()<Nvfp4Block>();
  if (format == NINFER_FP8_GROUPS) return body.template operator()<Fp8GroupsBlock>();
  if (format == NINFER_INT4) return body.template operator()<IntegerBlock<4>>();
  if (format == NINFER_INT5) return body.template operator()<SplitBlock<5, uint16_t>>();
  if (format == NINFER_INT6) return body.template operator()<SplitBlock<6, uint32_t>>();
  return body.template operator()<IntegerBlock<8>>();
}

template <class Block>
struct Run {
  Block* blocks;
  int count;
  void* scales;    // [kPanelRows] of Block::Scale
  uint8_t* zeros;  // [kPanelRows], if the matrix has zeros
};

template <class Block>
class Panel {
 public:
  Panel(const NinferMatrix& matrix, int index)
      : row_scales(advance_bytes(static_cast<float*>(matrix.data), index * bytes(matrix))), matrix_(matrix) {}

  static int64_t bytes(const NinferMatrix& matrix) {
    return kPanelRows * sizeof(float) + ceil_div(matrix.inputs, run_columns(matrix)) * lead_bytes(matrix) +
           matrix.inputs / kBlockColumns * sizeof(Block);
  }

  // Calls body(run, its first column).
  template <class Body>
  void for_each_run(Body body) const {
    uint8_t* lead = reinterpret_cast<uint8_t*>(row_scales + kPanelRows);
    for (int column = 0; column < matrix_.inputs; column += run_columns(matrix_)) {
      const int count = std::min(run_columns(matrix_), matrix_.inputs - column) / kBlockColumns;
      Block* blocks = reinterpret_cast<Block*>(lead + lead_bytes(matrix_));
      body(Run<Block>{blocks, count, lead, matrix_.has_zeros ? lead + scale_bytes() : nullptr}, column);
      lead = reinterpret_cast<uint8_t*>(blocks + count);
    }
  }

  float* const row_scales;

 private:
  static constexpr int64_t scale_bytes() {
    if constexpr (Grouped<Block>) return kPanelRows * sizeof(typename Block::Scale);
    return 0;
  }
  static int64_t lead_bytes(const NinferMatrix& matrix) { return scale_bytes() + (matrix.has_zeros ? kPanelRows : 0); }
  static int run_columns(const NinferMatrix& matrix) { return matrix.group > 0 ? matrix.group : kLongestRun; }

  const NinferMatrix matrix_;
};

inline int64_t panel_bytes(const NinferMatrix& matrix) {
  return with_block_type(matrix.format, [&]<class Block>() { return Panel<Block>::bytes(matrix); });
}

}  // namespace ninfer::cpu
