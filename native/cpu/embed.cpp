// residual[row] = table[token].
//
// Mapping: a thread takes a row.
#include "formats.h"
#include "kernels.h"
#include "residual.h"

namespace ninfer::cpu::NINFER_ISA {

void run(const NinferEmbed& op, Context context) {
  context.pool.for_each(op.batch.row_count, [&](int64_t row) {
    if (op.batch.rows[row].slot < 0) return;
    read_row(op.table, op.batch.rows[row].token, op.residual.values + row * op.table.inputs);
    write_normed(op.residual, row, op.table.inputs);
  });
}

}  // namespace ninfer::cpu::NINFER_ISA
