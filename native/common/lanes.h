// The bookkeeping of lanes, which one thread does for a sequence, and both backends do with the same code.
#pragma once

#include "arithmetic.h"

namespace ninfer {

NINFER_SHARED NinferRow padding_row() { return {-1, 0, 0, {}, 0}; }

NINFER_SHARED int logit_rows(const NinferBatch& batch) { return batch.width ? batch.width : 1; }

template <class Op>
NINFER_SHARED auto* history_of(const Op& op, int slot) {
  return op.histories + int64_t(slot) * op.history_stride;
}

NINFER_SHARED NinferMark mark_of(const NinferMark* marks, int sequence_index) {
  return marks ? marks[sequence_index] : NinferMark{};
}

// Whether a later row of the same sequence has this one's place in a ring.
NINFER_SHARED bool is_displaced(const NinferBatch& batch, int64_t index, int ring_rows) {
  return index + ring_rows < batch.row_count && batch.rows[index + ring_rows].slot == batch.rows[index].slot;
}

// Whether the token `back` places before a row's has a row too.
NINFER_SHARED bool is_in_batch(const NinferBatch& batch, int64_t index, int back) {
  return back <= index && batch.rows[index - back].slot == batch.rows[index].slot;
}

// What NinferBeginStep makes of sequence `index`.
NINFER_SHARED NinferSequence opened_sequence(const NinferBeginStep& op, int index) {
  const int width = op.batch.width;
  NinferSequence sequence = op.members ? op.members[index] : op.batch.sequences[index];
  if (op.members) sequence = {sequence.slot, index * width, sequence.rows ? width : 0, 0, 0, 0};
  if (op.lanes && sequence.rows) {
    const NinferLane& lane = op.lanes[sequence.slot];
    sequence.start = lane.processed + op.position_shift;
    sequence.unsettled = lane.unsettled;
    sequence.held = width && lane.known >= lane.limit;
  }
  return sequence;
}

NINFER_SHARED NinferCharted charted_at(const NinferBeginStep& op, int slot, int position) {
  if (!op.charts || position < 0) return {};
  const NinferLane& lane = op.charted_lanes[slot];
  if (position < lane.charted) return op.charts[int64_t(slot) * op.history_stride + position];
  return {{lane.lag, lane.lag, lane.lag}, 0};
}

NINFER_SHARED NinferRow opened_row(const NinferBeginStep& op, const NinferSequence& sequence, int offset) {
  const int position = sequence.start + offset;
  const bool masked = offset > 0 && op.mask_token >= 0;
  const int token = masked ? op.mask_token : history_of(op, sequence.slot)[position + op.token_shift];
  const NinferCharted own = charted_at(op, sequence.slot, position);
  const int feature = masked ? 0 : charted_at(op, sequence.slot, position + op.token_shift).feature;
  return {sequence.slot, position, token, {own.lags[0], own.lags[1], own.lags[2]}, feature};
}

NINFER_SHARED void write_row(const NinferBeginStep& op, int index, NinferRow row) {
  op.batch.rows[index] = row;
  if (op.shown_rows) op.shown_rows[index] = row;
}

NINFER_SHARED bool adjusts_logits(const NinferLane& lane) {
  return lane.biased || lane.repetition_penalty != 0 || lane.presence_penalty != 0 || lane.frequency_penalty != 0;
}

// A logit with the lane's bias and penalties, which also count its first `drafts` drafts.
NINFER_SHARED float adjusted(float logit, const NinferDraws& draws, const NinferLane& lane, int slot, int token,
                             int drafts) {
  const int64_t index = int64_t(slot) * draws.token_count + token;
  int count = draws.counts[index];
#ifdef __CUDA_ARCH__
#pragma unroll 4  // ptxas would go on to 16, and spill
#endif
  for (int i = 0; i < drafts; i++) count += history_of(draws, slot)[lane.known + i] == token;
  if (lane.biased) logit += draws.biases[index];
  if (count && lane.repetition_penalty != 0)
    logit = logit > 0 ? logit / lane.repetition_penalty : logit * lane.repetition_penalty;
  const int generated = count & ~NINFER_IN_PROMPT;
  return generated ? logit - lane.presence_penalty - lane.frequency_penalty * float(generated) : logit;
}

NINFER_SHARED int mask_words(const NinferMask& op) { return ceil_div(op.token_count, 32); }

// The mask of a sequence's row of logits, or null.
NINFER_SHARED const uint32_t* mask_of(const NinferMask& op, int sequence_index, int row) {
  const NinferSequence& sequence = op.batch.sequences[sequence_index];
  if (sequence.rows == 0 || !(static_cast<const volatile uint32_t*>(op.masked_rows)[sequence.slot] >> row & 1))
    return nullptr;
  return op.masks + (int64_t(sequence.slot) * op.slot_rows + row) * mask_words(op);
}

// How many of a used sequence's rows of logits NinferSample draws from.
NINFER_SHARED int due_draws(const NinferBatch& batch, const NinferSequence& sequence, const NinferLane& lane) {
  if (lane.known >= lane.limit) return 0;
  if (batch.width == 0) return lane.processed + sequence.rows == lane.known;
  return lane.drafted < batch.width ? lane.drafted + 1 : batch.width;
}

NINFER_SHARED bool stops_at(const NinferLane& lane, int token) {
  bool stops = false;
  for (int i = 0; i < NINFER_MOST_STOPS; i++) stops |= i < lane.stop_count && lane.stops[i] == token;
  return stops;
}

// The end of NinferSample for a used sequence, given its due draws.
NINFER_SHARED void commit_draws(const NinferSample& op, const NinferSequence& sequence, const int32_t* drawn) {
  const NinferDraws& draws = op.draws;
  const int64_t slot = sequence.slot;
  NinferLane lane = draws.lanes[slot];
  int32_t* next_tokens = history_of(draws, slot) + lane.known;
  const int due = due_draws(draws.batch, sequence, lane);

  int produced = 0;
  for (bool accepted = true; accepted && produced < due && lane.known + produced < lane.limit; produced++) {
    const int token = drawn[produced];
    accepted = token == next_tokens[produced];
    next_tokens[produced] = token;
    draws.counts[slot * draws.token_count + token]++;
    op.outputs[slot * NINFER_OUTPUT_RING + (lane.known + produced) % NINFER_OUTPUT_RING] = token;
    if (stops_at(lane, token)) lane.limit = lane.known + produced + 1;
  }
  if (produced)
    op.rounds[slot * NINFER_OUTPUT_RING + lane.known % NINFER_OUTPUT_RING] = {produced, due - 1, lane.copied};

  lane.processed += draws.batch.width ? produced : sequence.rows;
  lane.known += produced;
  lane.unsettled = draws.batch.width > 1 ? produced : 0;
  lane.drafted = lane.copied = 0;
  draws.lanes[slot] = lane;
}

struct OddsRequest {
  NinferOdds* out;  // null if nothing is wanted of the row
  const float* logits;
  int token;
  int count;
};

// What NinferFindOdds has to do for a sequence's row of logits.
NINFER_SHARED OddsRequest odds_request(const NinferFindOdds& op, int sequence_index, int row) {
  const NinferDraws& draws = op.draws;
  const NinferSequence& sequence = draws.batch.sequences[sequence_index];
  if (sequence.rows == 0) return {};
  const NinferLane& lane = draws.lanes[sequence.slot];
  const int position = sequence.start + (draws.batch.width ? row + 1 : sequence.rows);
  if (!lane.odds || lane.processed + 1 != lane.known || position >= lane.known) return {};
  const int64_t logit_row = sequence_index * logit_rows(draws.batch) + row;
  return {op.odds + sequence.slot * NINFER_OUTPUT_RING + position % NINFER_OUTPUT_RING,
          draws.logits + logit_row * draws.logits_stride, history_of(draws, sequence.slot)[position],
          lane.odds - 1 < draws.columns ? lane.odds - 1 : draws.columns};
}

// NinferCopyDraft for a used sequence.
NINFER_SHARED void copy_draft(const NinferCopyDraft& op, int slot) {
  NinferLane& lane = op.lanes[slot];
  int32_t* history = history_of(op, slot);
  const int known = lane.known, source = lane.copy_source, count = op.batch.width - 1;
  const bool agreed = lane.copy_length >= op.least_agreed_length && lane.drafted && history[known] == history[source];
  if (lane.copy_length < op.least_length && !agreed) return;
  int32_t copy[NINFER_MAX_WIDTH];  // all read before any is written, so that the reads overlap
  for (int i = 0; i < NINFER_MAX_WIDTH; i++) copy[i] = history[source + i % (known - source)];
  for (int i = 0; i < NINFER_MAX_WIDTH; i++) {
    if (i < count) history[known + i] = copy[i];
  }
  lane.drafted = count;
  lane.copied = 1;
}

}  // namespace ninfer
