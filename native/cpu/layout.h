// How the CPU holds a matrix, whatever the instruction set.
//
// A matrix is a list of panels of 32 rows. A panel is its row scales, then one block for every 16 columns. A block
// keeps the checkpoint's 32-bit words of codes, transposed, so that a vector holds the same columns of adjacent rows.
// The matmul therefore reads one stream from front to back and never adds across lanes.
#pragma once

#include <cstdint>

#include "../common/arithmetic.h"

namespace ninfer::cpu {

constexpr int kPanelRows = 32;
constexpr int kBlockColumns = 16;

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

// Returns body.operator()<Block>() for the format's block.
template <class Body>
auto with_block_type(int format, Body body) {
  if (format == NINFER_BF16) return body.template operator()<Bf16Block>();
  if (format == NINFER_FP8) return body.template operator()<Fp8Block>();
  return body.template operator()<Nvfp4Block>();
}

inline int64_t panel_bytes(int format, int inputs) {
  const int64_t block_bytes = with_block_type(format, []<class Block>() { return sizeof(Block); });
  return kPanelRows * sizeof(float) + inputs / kBlockColumns * block_bytes;
}

template <class Block>
struct Panel {
  Panel(const NinferMatrix& matrix, int index)
      : row_scales(advance_bytes(static_cast<float*>(matrix.data), index * panel_bytes(matrix.format, matrix.inputs))),
        blocks(reinterpret_cast<Block*>(row_scales + kPanelRows)) {}

  float* row_scales;
  Block* blocks;
};

}  // namespace ninfer::cpu
