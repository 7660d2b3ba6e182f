// The n-gram hash, which both backends compute with the same code. See ninfer_streams.h.
#pragma once

#include "lanes.h"

namespace ninfer {

NINFER_SHARED int64_t ngram_entry(const NinferHashNgrams& op, const NinferRow& row, int head) {
  if (row.slot < 0) return -1;
  const int tokens = head < op.heads / 2 ? NINFER_NGRAM_TOKENS - 1 : NINFER_NGRAM_TOKENS;
  uint64_t hash = uint64_t(row.token) * op.multipliers[0];
  bool separated = false;
  for (int back = 1; back < tokens; back++) {
    const int token = separated || back > row.position ? op.separator : history_of(op, row.slot)[row.position - back];
    separated = token == op.separator;
    hash ^= uint64_t(token) * op.multipliers[back];
  }
  const int64_t remainder = int64_t(hash) % op.sizes[head];
  return remainder + (remainder < 0 ? op.sizes[head] : 0) + op.offsets[head];
}

}  // namespace ninfer
