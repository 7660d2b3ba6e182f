// DFlash2's selector: each row's best few tokens, then a walk that rescores them given the token before.
//
// Mapping:  a thread takes a row to find its candidates, then a sequence to walk it.
// Layout:   in scratch for each row, its shortlist, then room for its scores or for two rows of the codebooks.
#include <algorithm>

#include "draw.h"
#include "formats.h"
#include "kernels.h"

namespace ninfer::cpu::NINFER_ISA {
namespace {

constexpr int kCandidates = NINFER_SELECTOR_CANDIDATES;

// In the order of their columns, which is what breaks a tie in the draw.
struct Shortlist {
  float scores[kCandidates];
  int32_t tokens[kCandidates];
};

int64_t selector_row_bytes(const NinferSelectDrafts& op) {
  return sizeof(Shortlist) + sizeof(float) * std::max(padded_columns(op.draws), 2 * op.successors.inputs);
}

Shortlist shortlist_of(const NinferDraws& draws, const float* scores) {
  // A heap with the worst column on top.
  int columns[kCandidates], count = 0;
  const auto better = [scores](int a, int b) { return scores[a] > scores[b] || (scores[a] == scores[b] && a < b); };
  for (int column = 0; column < draws.columns; column++) {
    if (token_of(draws.column_tokens, column) < 0) continue;
    if (count == kCandidates) {
      if (!better(column, columns[0])) continue;
      std::pop_heap(columns, columns + count--, better);
    }
    columns[count++] = column;
    std::push_heap(columns, columns + count, better);
  }
  std::sort(columns, columns + count);
  Shortlist shortlist{};
  for (int i = 0; i < count; i++) {
    shortlist.scores[i] = scores[columns[i]];
    shortlist.tokens[i] = token_of(draws.column_tokens, columns[i]);
  }
  return shortlist;
}

void add_pair_scores(const NinferSelectDrafts& op, int64_t row, int previous, Shortlist& shortlist, float* room) {
  const int rank = op.successors.inputs;
  float *context = room, *successor = room + rank;
  read_row(op.predecessors, previous, context);
  for (int r = 0; r < rank; r++) context[r] *= op.hidden[row * rank + r];
  for (int i = 0; i < kCandidates; i++) {
    read_row(op.successors, shortlist.tokens[i], successor);
    const float score = shortlist.scores[i] + dot(context, successor, rank);
    shortlist.scores[i] = std::isnan(score) ? -INFINITY : score;
  }
}

NinferLane without_filters(NinferLane lane) {
  lane.top_k = 0;
  lane.top_p = 1;
  lane.min_p = 0;
  return lane;
}

}  // namespace

int64_t scratch_bytes(const NinferSelectDrafts& op, int) { return op.draws.batch.row_count * selector_row_bytes(op); }

void run(const NinferSelectDrafts& op, Context context) {
  const NinferDraws& draws = op.draws;
  const auto sequences = used_sequences(draws.batch);
  const int width = draws.batch.width;
  const auto shortlist = [&](int row) {
    return static_cast<Shortlist*>(advance_bytes(context.scratch, row * selector_row_bytes(op)));
  };
  const auto room = [&](int row) { return reinterpret_cast<float*>(shortlist(row) + 1); };

  context.pool.for_each(sequences.size() * width, [&](int row) {
    if (row % width == 0) return;
    penalise_row(draws, row, sequences[row / width].slot, 0, room(row));
    *shortlist(row) = shortlist_of(draws, room(row));
  });
  context.pool.for_each(sequences.size(), [&](int index) {
    NinferLane& lane = draws.lanes[sequences[index].slot];
    int32_t* history = history_of(draws, sequences[index].slot);
    for (int draft = 0; draft < width - 1; draft++) {
      const int row = index * width + draft + 1, position = lane.known + draft;
      Shortlist& best = *shortlist(row);
      add_pair_scores(op, row, history[position - 1], best, room(row));
      history[position] =
          draw_token({best.scores, room(row), kCandidates}, best.tokens, without_filters(lane), position);
    }
    lane.drafted = width - 1;
  });
}

}  // namespace ninfer::cpu::NINFER_ISA
