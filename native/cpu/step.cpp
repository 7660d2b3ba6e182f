// A step's bookkeeping, which is too little work to share out.
#include <algorithm>

#include "../common/lanes.h"
#include "kernels.h"

namespace ninfer::cpu::NINFER_ISA {

void run(const NinferBeginStep& op, Context) {
  for (int index = 0; index < op.batch.row_count; index++) write_row(op, index, padding_row());
  for (int index = 0; index < op.batch.sequence_count; index++) {
    const NinferSequence sequence = op.batch.sequences[index] = opened_sequence(op, index);
    for (int i = 0; i < sequence.rows; i++) write_row(op, sequence.first_row + i, opened_row(op, sequence, i));
  }
}

void run(const NinferKeepRow& op, Context) {
  for (const NinferSequence& sequence : used_sequences(op.batch)) {
    if (const NinferMark mark = mark_of(op.marks, &sequence - op.batch.sequences); mark.rows) {
      const NinferBf16* last = op.rows + int64_t(sequence.first_row + mark.rows - 1) * op.stride;
      std::copy_n(last, op.width, advance_bytes(op.kept, mark.slot * op.slot_bytes));
    }
    NinferBf16* kept = advance_bytes(op.kept, sequence.slot * op.slot_bytes);
    const int64_t offset = op.save ? op.lanes[sequence.slot].processed - 1 - sequence.start : 0;
    if (offset < 0 || offset >= sequence.rows) continue;
    NinferBf16* row = op.rows + (sequence.first_row + offset) * op.stride;
    op.save ? std::copy_n(row, op.width, kept) : std::copy_n(kept, op.width, row);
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
