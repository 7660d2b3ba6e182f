// The ops that make weights: packing into the layout of layout.h, and random values.
#include <algorithm>

#include "../common/slabs.h"
#include "kernels.h"
#include "layout.h"

namespace ninfer::cpu::NINFER_ISA {
namespace {

// Copies the 16 codes from `column` on.
template <class Block>
void pack_codes(const NinferSlab& slab, int64_t slab_row, int column, Block& block, int row) {
  const int64_t index = (slab_row * slab.inputs + column) / kBlockColumns;
  const uint32_t* words = static_cast<const uint32_t*>(slab.codes) + index * std::size(block.words);
  for (auto& word : block.words) word[row] = *words++;
  if constexpr (requires { block.group_scales; }) {
    block.group_scales[row] = static_cast<const uint8_t*>(slab.group_scales)[index];
  }
}

template <Integer Block>
void pack_codes(const NinferSlab& slab, int64_t slab_row, int column, Block& block, int row) {
  uint32_t codes[kBlockColumns];
  for (int i = 0; i < kBlockColumns; i++) {
    const uint32_t code = integer_code<Block::kBits>(slab, slab_row, column + i) ^ 1 << (Block::kBits - 1);
    // Rotated, so that the last bits take the place of the high ones.
    codes[i] = (code >> Block::kLastBits | code << Block::kWordBits) & ((1 << Block::kBits) - 1);
  }
  const JoinedCodes<Block::kBits> joined(codes);
  for (size_t i = 0; i < std::size(block.words); i++) block.words[i][row] = joined.words[i];
  if constexpr (Block::kLastBits > 0) block.last_bits[row] = joined.high_bits;
}

template <class Block>
void pack_row(const NinferPack& op, int64_t slab_row) {
  const NinferSlab slab = op.source;
  const int matrix_row = packed_row(op, slab_row), row = matrix_row % kPanelRows;
  const Panel<Block> panel(op.target, matrix_row / kPanelRows);
  panel.row_scales[row] = slab.row_scales[slab_row];
  panel.for_each_run([&](const Run<Block>& run, int column) {
    if constexpr (Grouped<Block>) {
      using Scale = typename Block::Scale;
      const int64_t group = slab_row * groups_per_row(slab) + column / slab.group;
      static_cast<Scale*>(run.scales)[row] = static_cast<const Scale*>(slab.group_scales)[group];
      if (run.zeros) run.zeros[row] = slab.zeros[group];
    }
    for (int i = 0; i < run.count; i++) pack_codes(slab, slab_row, column + i * kBlockColumns, run.blocks[i], row);
  });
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

void run(const NinferRandomFill& op, Context context) {
  constexpr int64_t kRun = 1 << 14;
  context.pool.for_each(ceil_div(op.count, kRun), [op](int index) {
    const int64_t end = std::min(op.count, (index + 1) * kRun);
    for (int64_t i = index * kRun; i < end; i++)
      op.target[i] = to_bf16(bell_noise(op.seed, op.first + i) * op.deviation);
  });
}

}  // namespace ninfer::cpu::NINFER_ISA
