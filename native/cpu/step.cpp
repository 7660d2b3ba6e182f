// A step's bookkeeping, which is too little work to share out.
#include <algorithm>
#include <span>

#include "kernels.h"

namespace ninfer::cpu::NINFER_ISA {

void run(const NinferBeginStep& op, Context) {
  std::fill_n(op.batch.rows, op.batch.row_count, NinferRow{-1, 0, 0});
  for (NinferSequence& sequence : std::span(op.batch.sequences, op.batch.sequence_count)) {
    if (sequence.rows == 0) break;
    sequence.start = op.lanes[sequence.slot].processed;
    const int32_t* history = op.histories + int64_t(sequence.slot) * op.history_stride;
    for (int i = 0; i < sequence.rows; i++) {
      op.batch.rows[sequence.first_row + i] = {sequence.slot, sequence.start + i, history[sequence.start + i]};
    }
  }
}

void run(const NinferLastRows& op, Context) {
  const int spans = squares_per_row(op.width);
  for (int64_t index = 0; index < op.batch.sequence_count; index++) {
    const NinferSequence& sequence = op.batch.sequences[index];
    if (sequence.rows == 0) break;
    const int64_t last = sequence.first_row + sequence.rows - 1;
    std::copy_n(op.source.values + last * op.width, op.width, op.target.values + index * op.width);
    std::copy_n(op.source.squares + last * spans, spans, op.target.squares + index * spans);
  }
}

}  // namespace ninfer::cpu::NINFER_ISA
