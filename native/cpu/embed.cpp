// residual[row] = table[token].
//
// Mapping: a thread takes a row. It decodes the table row's neighbours too, and keeps one lane.
#include "formats.h"
#include "kernels.h"
#include "residual.h"

namespace ninfer::cpu::NINFER_ISA {
namespace {

template <class Block>
void read_row(const NinferMatrix& table, int token, float* values) {
  const Panel<Block> panel(table, token / kPanelRows);
  const int row = token % kPanelRows, lane = row % kLanes;
  for (int i = 0; i < table.inputs; i++) {
    values[i] = decode(panel.blocks[i / kBlockColumns], row - lane, i % kBlockColumns)[lane] * panel.row_scales[row];
  }
}

}  // namespace

void run(const NinferEmbed& op, Context context) {
  context.pool.for_each(op.batch.row_count, [&](int64_t row) {
    if (op.batch.rows[row].slot < 0) return;
    with_block_type(op.table.format, [&]<class Block>() {
      read_row<Block>(op.table, op.batch.rows[row].token, op.residual.values + row * op.table.inputs);
    });
    write_normed(op.residual, row, op.table.inputs);
  });
}

}  // namespace ninfer::cpu::NINFER_ISA
