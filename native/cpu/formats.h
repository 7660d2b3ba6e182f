// One decoder for each weight format. It turns a column of kLanes rows of a block into floats, exactly, leaving out the
// row scales and the run's Scaling. `column` is a constant once the callers' loops are unrolled.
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

// Codes are converted at the top of their lanes, which needs no extension of the sign, and so come out too large by
// 2^(32 - bits).
template <Integer Block>
Floats decode(const Block& block, int row, int column) {
  const Words words = load_as<Words>(&block.words[column * Block::kWordBits / 32][row]);
  if constexpr (Block::kBits == 8) return to_floats(raise_byte(words, column % 4));
  Words codes = words << (28 - column % 8 * 4) & 0xF0000000;
  if constexpr (Block::kLastBits > 0) {
    const int shift = 32 - Block::kBits - column * Block::kLastBits;
    const Words last = load_widened(block.last_bits + row);
    codes |= (shift < 0 ? last >> -shift : last << shift) & ((1 << Block::kLastBits) - 1) << (32 - Block::kBits);
  }
  return to_floats(codes);
}

// In one run, a row's weights are what the decoder gives * scale + offset. For integers that is exact.
struct Scaling {
  template <class Block>
  explicit Scaling(const Run<Block>& run) {
    for (int row = 0; row < kPanelRows; row += kLanes) {
      if constexpr (Integer<Block>) {
        const Floats steps = load_fp16(static_cast<const uint16_t*>(run.scales) + row);
        store(scales + row, steps * (1.f / (1 << (32 - Block::kBits))));
        if (run.zeros)
          store(offsets + row, steps * to_floats((1 << (Block::kBits - 1)) - load_widened(run.zeros + row)));
      } else {
        store(scales + row, Grouped<Block> ? load(static_cast<const float*>(run.scales) + row) : splat(1));
      }
    }
  }

  alignas(Floats) float scales[kPanelRows];
  float offsets[kPanelRows] = {};
};

// One row, scale included. It decodes the row's neighbours too, and keeps one lane.
inline void read_row(const NinferMatrix& matrix, int index, float* values) {
  with_block_type(matrix.format, [&]<class Block>() {
    const Panel<Block> panel(matrix, index / kPanelRows);
    const int row = index % kPanelRows, lane = row % kLanes;
    panel.for_each_run([&](const Run<Block>& run, int first) {
      const Scaling scaling(run);
      const float scale = scaling.scales[row], offset = scaling.offsets[row];
      for (int i = 0; i < run.count * kBlockColumns; i++) {
        const float code = decode(run.blocks[i / kBlockColumns], row - lane, i % kBlockColumns)[lane];
        values[first + i] = (code * scale + offset) * panel.row_scales[row];
      }
    });
  });
}

}  // namespace ninfer::cpu::NINFER_ISA
