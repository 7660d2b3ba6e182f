// residual[row] = table[token], or the row's feature.
//
// Mapping: a thread takes a row.
#include "formats.h"
#include "kernels.h"
#include "residual.h"

namespace ninfer::cpu::NINFER_ISA {

void run(const NinferEmbed& op, Context context) {
  context.pool.for_each(op.batch.row_count, [&](int64_t row) {
    const NinferRow& source = op.batch.rows[row];
    if (source.slot < 0) return;
    const int64_t width = op.table.inputs;
    if (op.features && source.feature) {
      convert(op.features + (source.feature - 1) * width, width, op.residual.values + row * width);
    } else {
      read_row(op.table, source.token, op.residual.values + row * width);
    }
    write_normed(op.residual, row, width);
  });
}

}  // namespace ninfer::cpu::NINFER_ISA
