// One decoder for each weight format. It turns a column of kLanes rows of a block into floats, exactly, leaving out
// only the row scales. `column` is a constant once the callers' loops are unrolled.
#pragma once

#include "layout.h"
#include "simd.h"

namespace ninfer::cpu::NINFER_ISA {

// From the top byte of each lane. Its fields, moved into a float's, give the value / 2^120, subnormals included.
inline Floats decode_e4m3(Words top_bytes) { return Floats(Words(Ints(top_bytes) >> 4) & 0x87F00000) * 0x1p120f; }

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

inline Floats decode(const Bf16Block& block, int row, int column) {
  const Words words = load_as<Words>(&block.words[column / 2][row]);
  return Floats(column % 2 ? words & 0xFFFF0000 : words << 16);
}

inline Floats decode(const Fp8Block& block, int row, int column) {
  return decode_e4m3(load_as<Words>(&block.words[column / 4][row]) << (24 - column % 4 * 8));
}

inline Floats decode(const Nvfp4Block& block, int row, int column) {
  const Floats scales = decode_e4m3(load_widened(&block.group_scales[row]) << 24);
  return decode_e2m1(load_as<Words>(&block.words[column / 8][row]) >> (column % 8 * 4)) * scales;
}

// One row, scale included. It decodes the row's neighbours too, and keeps one lane.
inline void read_row(const NinferMatrix& matrix, int index, float* values) {
  with_block_type(matrix.format, [&]<class Block>() {
    const Panel<Block> panel(matrix, index / kPanelRows);
    const int row = index % kPanelRows, lane = row % kLanes;
    for (int i = 0; i < matrix.inputs; i++) {
      values[i] = decode(panel.blocks[i / kBlockColumns], row - lane, i % kBlockColumns)[lane] * panel.row_scales[row];
    }
  });
}

}  // namespace ninfer::cpu::NINFER_ISA
