// One decoder for each weight format. It turns a column of kLanes rows of a block into floats, leaving out the row
// scales, and for Decoder to apply, what leads the run. `column` is a constant once the callers' loops are unrolled.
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

template <int kBits>
Words unpack_field(const uint8_t (*bytes)[kPanelRows], int row, int index) {
  const int shift = index * kBits % 8;
  const Words fields = load_widened(&bytes[index * kBits / 8][row]) >> shift;
  return shift + kBits == 8 ? fields : fields & ((1 << kBits) - 1);
}

template <Integer Block>
Floats decode(const Block& block, int row, int column) {
  Words codes = unpack_field<Block::kLowBits>(block.bytes, row, column);
  if constexpr (Block::kHighBits > 0) {
    codes |= unpack_field<Block::kHighBits>(block.bytes + Block::kLowBytes, row, column) << Block::kLowBits;
  }
  return to_floats(codes);
}

// The weights of kLanes rows of a run, without their row scales. Only those of FP8_GROUPS can need rounding.
template <class Block>
class Decoder {
 public:
  Decoder() = default;

  Decoder(const Run<Block>& run, int row) {
    if constexpr (Integer<Block>) {
      scales_ = decode_fp16(load_widened(static_cast<const uint16_t*>(run.scales) + row));
      offsets_ = -scales_ * (run.zeros ? to_floats(load_widened(run.zeros + row)) : splat(1 << (Block::kBits - 1)));
    } else if constexpr (Grouped<Block>) {
      scales_ = load(static_cast<const float*>(run.scales) + row);
    }
  }

  Floats operator()(const Block& block, int row, int column) const {
    const Floats codes = decode(block, row, column);
    if constexpr (Integer<Block>) return codes * scales_ + offsets_;
    if constexpr (Grouped<Block>) return codes * scales_;
    return codes;
  }

 private:
  Floats scales_, offsets_;
};

// One row, scale included. It decodes the row's neighbours too, and keeps one lane.
inline void read_row(const NinferMatrix& matrix, int index, float* values) {
  with_block_type(matrix.format, [&]<class Block>() {
    Panel<Block> panel(matrix, index / kPanelRows);
    const int row = index % kPanelRows, lane = row % kLanes;
    panel.walk_to(matrix.inputs, [&](const Run<Block>& run, int first) {
      const Decoder decoder(run, row - lane);
      for (int i = 0; i < run.count * kBlockColumns; i++) {
        const Floats weights = decoder(run.blocks[i / kBlockColumns], row - lane, i % kBlockColumns);
        values[first + i] = weights[lane] * panel.row_scales[row];
      }
    });
  });
}

}  // namespace ninfer::cpu::NINFER_ISA
