// The ops that make weights: packing into the layout of layout.h, quantizing, and random values.
#include <algorithm>

#include "formats.h"
#include "kernels.h"

namespace ninfer::cpu::NINFER_ISA {
namespace {

template <class Block>
void pack_row(const NinferPack& op, int64_t slab_row) {
  constexpr int kWords = std::extent_v<decltype(Block::words)>;
  const int blocks = op.source.inputs / kBlockColumns;
  const int matrix_row = packed_row(op, slab_row), row = matrix_row % kPanelRows;
  const Panel<Block> panel(op.target, matrix_row / kPanelRows);
  const uint32_t* words = static_cast<const uint32_t*>(op.source.codes) + slab_row * blocks * kWords;
  panel.row_scales[row] = op.source.row_scales[slab_row];
  for (int index = 0; index < blocks; index++) {
    Block& block = panel.blocks[index];
    for (int word = 0; word < kWords; word++) block.words[word][row] = *words++;
    if constexpr (requires { block.group_scales; }) {
      block.group_scales[row] = static_cast<const uint8_t*>(op.source.group_scales)[slab_row * blocks + index];
    }
  }
}

template <class Format>
void encode_group(const NinferBf16* values, float scale, uint32_t (&codes)[kBlockColumns]) {
  for (int i = 0; i < kBlockColumns; i += kLanes) {
    const Words encoded = Format::encode(load(values + i) / scale);
    std::memcpy(codes + i, &encoded, sizeof encoded);
  }
}

float largest_magnitude(const NinferBf16* values, int count) {
  NinferBf16 largest = 0;
  for (int i = 0; i < count; i++) largest = std::max<NinferBf16>(largest, values[i] & 0x7FFF);
  return to_float(largest);
}

void quantize_row(const NinferBf16* source, const NinferSlab slab, int64_t row) {
  const int64_t first = row * slab.inputs;
  const float largest = largest_magnitude(source + first, slab.inputs);
  const float range = slab.format == NINFER_FP8 ? E4m3::kLargest : E4m3::kLargest * E2m1::kLargest;
  const float row_scale = slab.row_scales[row] = largest > 0 ? largest / range : 1.f;
  uint8_t* bytes = static_cast<uint8_t*>(slab.codes);
  for (int64_t i = first; i < first + slab.inputs; i += kBlockColumns) {
    uint32_t codes[kBlockColumns];
    if (slab.format == NINFER_FP8) {
      encode_group<E4m3>(source + i, row_scale, codes);
      std::ranges::copy(codes, bytes + i);
      continue;
    }
    const float wanted = largest_magnitude(source + i, kBlockColumns) / (E2m1::kLargest * row_scale);
    const Words group_scale = E4m3::encode(splat(wanted));
    const float scale = decode_e4m3(group_scale << 24)[0] * row_scale;
    static_cast<uint8_t*>(slab.group_scales)[i / kBlockColumns] = group_scale[0];
    encode_group<E2m1>(source + i, scale > 0 ? scale : INFINITY, codes);
    for (int pair = 0; pair < kBlockColumns / 2; pair++)
      bytes[i / 2 + pair] = codes[2 * pair] | codes[2 * pair + 1] << 4;
  }
}

}  // namespace

void run(const NinferPack& op, Context context) {
  // A panel's rows share cache lines, so they stay on one thread.
  context.pool.for_each(ceil_div(op.source.rows, kPanelRows), [&](int index) {
    for (int row = index * kPanelRows; row < std::min(op.source.rows, (index + 1) * kPanelRows); row++) {
      with_block_type(op.source.format, [&]<class Block>() { pack_row<Block>(op, row); });
    }
  });
}

void run(const NinferQuantize& op, Context context) {
  context.pool.for_each(op.target.rows, [&](int row) { quantize_row(op.source, op.target, row); });
}

void run(const NinferRandomFill& op, Context context) {
  constexpr int64_t kRun = 1 << 14;
  context.pool.for_each(ceil_div(op.count, kRun), [op](int index) {
    const int64_t end = std::min(op.count, (index + 1) * kRun);
    for (int64_t i = index * kRun; i < end; i++)
      op.target[i] = to_bf16(bell_noise(op.seed, op.first + i) * op.deviation);
  });
}

}  // namespace ninfer::cpu::NINFER_ISA
