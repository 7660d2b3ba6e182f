// How the CPU holds a matrix, whatever the instruction set.
//
// A matrix is a list of panels of 32 rows. A panel is its row scales, then its runs of columns. A run is one group, led
// by its scales and any zeros, or in the formats that have no such groups, 128 columns. It has a block for every 16
// columns. A block keeps the checkpoint's words or bytes of codes, transposed, so that a vector holds the same columns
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

// The low bits of the codes come first, then any high bits, each as in NINFER_BY_ROWS.
template <int kCodeBits>
struct IntegerBlock {
  using Scale = uint16_t;  // FP16
  static constexpr int kBits = kCodeBits, kLowBits = kBits == 8 ? 8 : 4, kHighBits = kBits - kLowBits;
  static constexpr int kLowBytes = kBlockColumns * kLowBits / 8;

  uint8_t bytes[kBlockColumns * kBits / 8][kPanelRows];
};

// Writes a block's worth of codes, of 4 to 8 bits, as in NINFER_BY_ROWS.
template <int kBits>
void join_codes(const uint32_t* codes, uint8_t* low, uint8_t* high) {
  const auto join = [codes](int first_bit, int bits, uint8_t* bytes) {
    for (int first = 0; first < kBlockColumns; first += 8 / bits) {
      uint32_t byte = 0;
      for (int i = 0; i < 8 / bits; i++) byte |= (codes[first + i] >> first_bit & ((1 << bits) - 1)) << i * bits;
      *bytes++ = byte;
    }
  };
  using Block = IntegerBlock<kBits>;
  join(0, Block::kLowBits, low);
  if constexpr (Block::kHighBits > 0) join(Block::kLowBits, Block::kHighBits, high);
}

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
  if (format == NINFER_INT5) return body.template operator()<IntegerBlock<5>>();
  if (format == NINFER_INT6) return body.template operator()<IntegerBlock<6>>();
  return body.template operator()<IntegerBlock<8>>();
}

template <class Block>
struct Run {
  Block* blocks;
  int count;
  void* scales = nullptr;    // [kPanelRows] of Block::Scale
  uint8_t* zeros = nullptr;  // [kPanelRows], if the matrix has zeros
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

  // Calls body(run, its first column) for the runs up to column `end`, going on from where the last call stopped.
  template <class Body>
  void walk_to(int end, Body body) {
    while (column_ < end) {
      const int count = std::min(run_columns(matrix_), end - column_) / kBlockColumns;
      Block* blocks = reinterpret_cast<Block*>(next_ + lead_bytes(matrix_));
      body(Run<Block>{blocks, count, next_, matrix_.has_zeros ? next_ + scale_bytes() : nullptr}, column_);
      next_ = reinterpret_cast<uint8_t*>(blocks + count);
      column_ += count * kBlockColumns;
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
  uint8_t* next_ = reinterpret_cast<uint8_t*>(row_scales + kPanelRows);
  int column_ = 0;
};

inline int64_t panel_bytes(const NinferMatrix& matrix) {
  return with_block_type(matrix.format, [&]<class Block>() { return Panel<Block>::bytes(matrix); });
}

}  // namespace ninfer::cpu
