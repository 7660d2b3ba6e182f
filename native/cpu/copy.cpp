// Drafts that continue an earlier part of the history.
//
// Mapping:  a thread takes a sequence and searches from its end, so the first match of each length is the latest.
#include <algorithm>

#include "../common/lanes.h"
#include "kernels.h"

namespace ninfer::cpu::NINFER_ISA {
namespace {

// How many of the tokens before `source` equal those before `known`.
int match_length(const int32_t* history, int source, int known) {
  const int most = std::min<int>(source, NINFER_LONGEST_MATCH);
  int length = 0;
  while (length < most && history[source - 1 - length] == history[known - 1 - length]) length++;
  return length;
}

}  // namespace

void run(const NinferFindCopy& op, Context context) {
  const auto sequences = used_sequences(op.batch);
  context.pool.for_each(sequences.size(), [&](int index) {
    const int slot = sequences[index].slot;
    NinferLane& lane = op.lanes[slot];
    int best_source = lane.known - 1, best_length = 0;
    for (int source = lane.known - 1; source > best_length && best_length < NINFER_LONGEST_MATCH; source--) {
      const int length = match_length(history_of(op, slot), source, lane.known);
      if (length > best_length) {
        best_source = source;
        best_length = length;
      }
    }
    lane.copy_source = best_source;
    lane.copy_length = op.lengths[slot] = best_length;
  });
}

void run(const NinferCopyDraft& op, Context) {
  for (const NinferSequence& sequence : used_sequences(op.batch)) copy_draft(op, sequence.slot);
}

}  // namespace ninfer::cpu::NINFER_ISA
