// Draws tokens: the model's, which verify the drafts, and a drafter's.
//
// Mapping:  a thread takes a row of logits. No row's draw depends on another's, so only the commit is in order.
// Layout:   each row's scores and weights in scratch, and after them all the drawn tokens.
#include "draw.h"
#include "kernels.h"

namespace ninfer::cpu::NINFER_ISA {
namespace {

int64_t all_logit_rows(const NinferDraws& draws) { return draws.batch.sequence_count * logit_rows(draws.batch); }
int64_t candidates_bytes(const NinferDraws& draws) { return 2 * sizeof(float) * padded_columns(draws); }

// The token at `distance` from the lane's `known`.
int draw_row(const NinferDraws& draws, int row, int slot, int counted_drafts, int distance, void* scratch) {
  float* scores = static_cast<float*>(advance_bytes(scratch, row * candidates_bytes(draws)));
  penalise_row(draws, row, slot, counted_drafts, scores);
  const NinferLane& lane = draws.lanes[slot];
  const int count = padded_columns(draws);
  return draw_token({scores, scores + count, count}, draws.column_tokens, lane, lane.known + distance);
}

}  // namespace

int64_t scratch_bytes(const NinferSample& op, int) {
  return all_logit_rows(op.draws) * (candidates_bytes(op.draws) + sizeof(int32_t));
}

void run(const NinferSample& op, Context context) {
  const NinferDraws& draws = op.draws;
  const auto sequences = used_sequences(draws.batch);
  const int width = logit_rows(draws.batch);
  auto* drawn = static_cast<int32_t*>(advance_bytes(context.scratch, all_logit_rows(draws) * candidates_bytes(draws)));
  context.pool.for_each(sequences.size() * width, [&](int row) {
    const NinferSequence& sequence = sequences[row / width];
    const int offset = row % width;
    if (offset >= due_draws(draws.batch, sequence, draws.lanes[sequence.slot])) return;
    drawn[row] = draw_row(draws, row, sequence.slot, offset, offset, context.scratch);
  });
  for (size_t index = 0; index < sequences.size(); index++) commit_draws(op, sequences[index], drawn + index * width);
}

int64_t scratch_bytes(const NinferDraft& op, int) { return all_logit_rows(op.draws) * candidates_bytes(op.draws); }

void run(const NinferDraft& op, Context context) {
  const NinferDraws& draws = op.draws;
  const auto sequences = used_sequences(draws.batch);
  const int width = draws.batch.width;
  context.pool.for_each(sequences.size() * width, [&](int row) {
    if (row % width < op.skipped_rows) return;
    const int slot = sequences[row / width].slot, draft = op.first_draft + row % width - op.skipped_rows;
    const int token = draw_row(draws, row, slot, op.first_draft, draft, context.scratch);
    history_of(draws, slot)[draws.lanes[slot].known + draft] = token;
  });
  for (const NinferSequence& sequence : sequences) {
    draws.lanes[sequence.slot].drafted = op.first_draft + width - op.skipped_rows;
  }
}

}  // namespace ninfer::cpu::NINFER_ISA
