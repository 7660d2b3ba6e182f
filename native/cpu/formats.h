// One decoder for each weight format. It turns a column of kLanes rows of a block into floats, exactly, leaving out
// only the row scales. `column` is a constant once the callers' loops are unrolled.
#pragma once

#include "layout.h"
#include "minifloats.h"

namespace ninfer::cpu::NINFER_ISA {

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
