// What the kernels that draw tokens share: rows of penalised logits, and the best logit of each slice of a row.
#pragma once

#include "../common/lanes.h"
#include "gpu.cuh"
#include "numeric.cuh"

namespace ninfer::cuda {

constexpr int kSliceColumns = 256;

// Which rows of an op's logits are drawn from. Grids have a row in y and a sequence in z.
struct DrawPlan {
  NinferDraws draws;
  bool verifies;  // or else drafts
  int first_draft;
  int skipped_rows;

  __host__ __device__ int rows() const { return logit_rows(draws.batch) - skipped_rows; }
  __host__ __device__ int slices() const { return ceil_div(draws.columns, kSliceColumns); }
  int64_t all_rows() const { return int64_t(draws.batch.sequence_count) * rows(); }
  dim3 grid(int blocks_per_row) const { return dim3(blocks_per_row, rows(), draws.batch.sequence_count); }
};

// Writes [all rows, slices].
std::function<void(float* slice_bests)> plan_slice_bests(Gpu& gpu, const DrawPlan& plan);

class LogitRow {
 public:
  __device__ LogitRow(const DrawPlan& plan, int sequence_index, int row) : draws_(plan.draws) {
    const NinferSequence sequence = draws_.batch.sequences[sequence_index];
    if (sequence.rows == 0) return;
    lane = draws_.lanes[sequence.slot];
    due = !plan.verifies || row < due_draws(draws_.batch, sequence, lane);
    slot = sequence.slot;
    position = lane.known + plan.first_draft + row;
    index = sequence_index * plan.rows() + row;
    values_ = draws_.logits +
              (int64_t(sequence_index) * logit_rows(draws_.batch) + plan.skipped_rows + row) * draws_.logits_stride;
    counted_drafts_ = plan.verifies ? row : plan.first_draft;
  }

  // Negative for an unused column.
  __device__ int token(int column) const { return draws_.column_tokens ? draws_.column_tokens[column] : column; }

  // Comparable, except that a column without a token is below them all.
  __device__ float operator[](int column) const {
    const int inside = min(column, draws_.columns - 1), id = token(inside);
    float logit = values_[inside];
    if (adjusts_logits(lane)) logit = adjusted(logit, draws_, lane, slot, max(id, 0), counted_drafts_);
    return column == inside && id >= 0 ? comparable(logit) : -INFINITY;
  }

  bool due = false;  // if not, nothing else is set
  NinferLane lane;
  int slot;
  int position;  // of the token to draw
  int index;     // among all the rows that the plan draws from

 private:
  const NinferDraws& draws_;
  const float* values_;
  int counted_drafts_;
};

// A score and an index in one integer, which is larger for the higher score, and of equals for the lower index.
using Rank = unsigned long long;

__device__ __forceinline__ Rank rank_of(float score, int index) {
  const uint32_t bits = __float_as_uint(score + 0.f);  // -0 ties with 0
  return Rank(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | uint32_t(~index);
}

__device__ __forceinline__ float score_of(Rank rank) {
  const uint32_t bits = rank >> 32;
  return __uint_as_float(bits >> 31 ? bits & ~(1u << 31) : ~bits);
}

__device__ __forceinline__ int index_of(Rank rank) { return ~uint32_t(rank); }

}  // namespace ninfer::cuda
