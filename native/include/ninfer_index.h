// The op that chooses which keys a sparse NinferAttention sees. It follows the conventions of ninfer_ops.h.
#pragma once

#include "ninfer_ops.h"

enum {
  NINFER_INDEX_HEADS = 4,
  NINFER_INDEX_HEAD_SIZE = 128,
};

// One token's part in its block's key.
typedef struct {
  NinferBf16 key[NINFER_INDEX_HEAD_SIZE];
  int32_t lags[3];
  int32_t padding;
} NinferRawKey;

// Gives a key to each block that the step completes: the mean of its NINFER_BLOCK_TOKENS raw keys, normed, turned by
// its first token's position as in NinferAttention, and rounded to BF16.
//
// Then each row scores the blocks that are complete up to and including itself: the sum over its queries, which are
// normed, turned and rounded likewise, of max(dot(query, key), 0), where NaN counts as 0. It selects the best `budget`,
// or all if there are fewer; of equals, the earliest. What a page holds past them has no effect.
typedef struct {
  NinferBatch batch;
  const NinferBf16* projected;  // a row: any NINFER_INDEX_HEADS queries, then the raw key
  int32_t projected_stride;     // a multiple of 8
  const float* query_norm;      // [NINFER_INDEX_HEAD_SIZE], like the next
  const float* key_norm;
  float eps;
  const float* frequencies;  // these five are as in NinferAttention
  int32_t rotary_pairs;
  int32_t height_pairs;
  int32_t width_pairs;
  float rotary_scale;
  NinferBf16* pages;  // this layer's part of page 0: [NINFER_PAGE_TOKENS / NINFER_BLOCK_TOKENS, NINFER_INDEX_HEAD_SIZE]
  int64_t page_bytes;
  NinferRawKey* ring;  // slot 0's. Position p is at p % ring_rows; a step leaves its last ring_rows there
  int32_t ring_rows;   // at least NINFER_BLOCK_TOKENS - 1 + max(batch.width, 1)
  int64_t slot_bytes;
  int32_t budget;  // at most NINFER_MOST_SELECTED; 0 without `selected`
  int32_t*
      selected;  // [rows, budget]: block numbers in rising order, and then anything. If null, the rows have no queries
} NinferIndex;
