// Takes the tokens that the host has ruled out from rows of logits. A thread takes a row.
#include "../common/lanes.h"
#include "kernels.h"

namespace ninfer::cpu::NINFER_ISA {

void run(const NinferMask& op, Context context) {
  if (!*op.enabled) return;
  const int width = logit_rows(op.batch);
  context.pool.for_each(op.batch.sequence_count * width, [&](int64_t row) {
    const uint32_t* mask = mask_of(op, row / width, row % width);
    if (!mask) return;
    float* logits = op.logits + row * op.logits_stride;
    for (int token = 0; token < op.token_count; token++) {
      if (!(mask[token / 32] >> token % 32 & 1)) logits[token] = -INFINITY;
    }
  });
}

}  // namespace ninfer::cpu::NINFER_ISA
