// What the attention kernels share: the layout of a page, and how the work is cut up.
//
// The query heads of one KV head are packed with the tokens: a sequence's query m is head m % group of token m / group.
// An item of work is a tile of those queries against a span of pages. The span comes from the lengths on the device,
// so that one graph serves any mixture of them, and a long sequence gets more blocks than a short one.
#pragma once

#include "../common/kv_formats.h"
#include "gpu.cuh"
#include "numeric.cuh"

namespace ninfer::cuda {

// The op, with the sizes of one head's part of a page.
struct Attention : NinferAttention {
  int key_bytes = kv_bytes(key_format, head_size);
  int head_bytes = key_bytes + kv_bytes(value_format, head_size);
};

// Normalises and rotates the queries into `queries`, and the keys into their pages, and appends the values.
std::function<void(NinferBf16* queries)> plan_append(Gpu& gpu, const NinferAttention& op);

// Calls body(size), where size() is the head size as a constant.
template <class Body>
auto with_head_size(int head_size, Body body) {
  if (head_size == 256) return body(std::integral_constant<int, 256>{});
  if (head_size == 128) return body(std::integral_constant<int, 128>{});
  return body(std::integral_constant<int, 64>{});
}

// Where a KV head's query is kept, counting from a row's first. A tile of queries is then one run of memory.
__device__ __forceinline__ int64_t query_offset(const NinferAttention& op, int kv_head, int row, int query) {
  return ((int64_t(kv_head) * op.batch.row_count + row) * (op.query_heads / op.kv_heads) + query) * op.head_size;
}

// One head's keys in a slot's page. Its values follow them.
__device__ __forceinline__ uint8_t* page_keys(const Attention& op, int slot, int page, int kv_head) {
  const int64_t offset = op.ring_pages
                             ? slot * op.slot_bytes + page % op.ring_pages * op.page_bytes
                             : op.batch.page_tables[int64_t(slot) * op.batch.page_table_stride + page] * op.page_bytes;
  return static_cast<uint8_t*>(op.pages) + offset + kv_head * op.head_bytes;
}

// Positions from `first` to `last`.
struct KeyRange {
  int first;
  int last;

  __device__ int first_page() const { return first / NINFER_PAGE_TOKENS; }
  __device__ int end_page() const { return last / NINFER_PAGE_TOKENS + 1; }
  __device__ KeyRange from(int origin) const { return {first - origin, last - origin}; }
  __device__ bool has(int key) const { return key >= first && key <= last; }
  // All ones if it has the key, or else 0.
  __device__ uint32_t mask(int key) const { return ~(((key - first) | (last - key)) >> 31); }
};

// The keys that some token of a sequence from first_token to last_token sees. With the two swapped, those that all do.
__device__ __forceinline__ KeyRange seen_keys(const NinferAttention& op, const NinferSequence& sequence,
                                              int first_token, int last_token) {
  const int reach = op.window ? op.window - 1 : 1 << 30;
  const int last = op.bidirectional ? min(last_token + reach, sequence.rows - 1) : last_token;
  return {max(sequence.start + first_token - reach, 0), sequence.start + last};
}

// One sequence's items: first_item + tile * splits + split.
struct SequenceWork {
  NinferSequence sequence;  // of no rows if nothing matched
  int first_item;
  int splits;
  int span;
};

struct WorkDivision {
  int group;
  int tile_queries;
  int budget;          // there are at most this many items more than tiles; 0 never splits
  int row_splits = 0;  // in sparse attention, which has no budget

  // Sparse attention treats each row as a sequence of its own, whose keys are the selected ones, end to end.
  __device__ SequenceWork of_row(const NinferAttention& op, int index) const {
    const NinferRow row = op.batch.rows[index];
    if (row.slot < 0) return {};
    const int seen = row.position + 1;
    const int keys = min(complete_blocks(row.position), op.budget) * NINFER_BLOCK_TOKENS + seen % NINFER_BLOCK_TOKENS;
    return {{row.slot, index, 1, keys - 1},
            index * row_splits,
            row_splits,
            ceil_div(keys, NINFER_PAGE_TOKENS * row_splits)};
  }

  // By a whole warp: the first sequence for which matches(sequence, end of its items) holds.
  template <class Matches>
  __device__ SequenceWork find(const NinferAttention& op, Matches matches) const {
    const NinferBatch& batch = op.batch;
    const auto load = [&](int s) { return s < batch.sequence_count ? batch.sequences[s] : NinferSequence{}; };
    const auto tiles = [&](const NinferSequence& s) { return ceil_div(s.rows * group, tile_queries); };
    const auto pages = [&](const NinferSequence& s) {
      const KeyRange keys = seen_keys(op, s, 0, s.rows - 1);
      return s.rows ? keys.end_page() - keys.first_page() : 0;
    };

    int span = 1 << 24;
    if (budget) {
      int total = 0;
      for (int s = lane_index(); s < batch.sequence_count; s += kWarp) total += tiles(load(s)) * pages(load(s));
      span = max(ceil_div(warp_sum(total), budget), 1);
    }
    for (int first = 0, items_before = 0; first < batch.sequence_count; first += kWarp) {
      const NinferSequence sequence = load(first + lane_index());
      const int splits = ceil_div(pages(sequence), span), items = tiles(sequence) * splits;
      const int end = items_before + warp_running_sum(items);
      if (const uint32_t found = __ballot_sync(kAllLanes, sequence.rows && matches(sequence, end))) {
        const int lane = __ffs(found) - 1;
        return {batch.sequences[first + lane], __shfl_sync(kAllLanes, end - items, lane),
                __shfl_sync(kAllLanes, splits, lane), span};
      }
      items_before = __shfl_sync(kAllLanes, end, kWarp - 1);
    }
    return {};
  }
};

}  // namespace ninfer::cuda
