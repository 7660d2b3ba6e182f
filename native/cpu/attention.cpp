// out = softmax(q * K^T) * V * sigmoid(gate), over the keys in reach, after appending this step's keys and values.
//
// Bound:    memory when decoding, arithmetic in a prefill.
// Mapping:  the queries of a sequence that share a KV head are numbered by row, then head. A thread takes a tile of
//           them through the pages; see softmax.h. Decoding has too few tiles for the threads, so it splits the pages
//           too and merges the parts from scratch. A row that sees only some blocks has tiles of its own, which gather
//           them into pages.
#include <algorithm>
#include <span>

#include "../common/lanes.h"
#include "kernels.h"
#include "softmax.h"

namespace ninfer::cpu::NINFER_ISA {
namespace {

constexpr int kPrefillVectors = 3;

struct Tile {
  const NinferSequence* sequence;
  int kv_head;
  int first_query;
  int queries;
  int split;
};

int split_count(const NinferAttention& op, int threads) {
  return op.batch.width ? ceil_div(2 * threads, op.kv_heads) : 1;
}

int64_t rotation_bytes(const NinferAttention& op) { return op.batch.row_count * sizeof(Rotation); }

class Attention {
 public:
  Attention(const NinferAttention& op, Context context)
      : op_(op),
        size_(op.head_size),
        group_(op.query_heads / op.kv_heads),
        splits_(split_count(op, context.pool.threads())),
        rotations_(static_cast<Rotation*>(context.scratch)),
        parts_(static_cast<Part*>(advance_bytes(context.scratch, rotation_bytes(op)))) {}

  void append(int row) const {
    const int slot = op_.batch.rows[row].slot, position = op_.batch.rows[row].position;
    if (slot < 0 || (op_.ring_pages && is_displaced(op_.batch, row, op_.ring_pages * kPageTokens))) return;
    rotations_[row] = Rotation(op_, op_.batch.rows[row]);
    for (int head = 0; head < op_.kv_heads; head++) {
      float key[kLargestHead], value[kLargestHead];
      prepare(projected(row, key_column(op_, head)), op_.key_norm, row, key);
      convert(projected(row, value_column(op_, head)), size_, value);
      if (spreads_values(op_)) spread(value, size_);
      const Page page = page_of(slot, position, head);
      page.keys.write(position % kPageTokens, key);
      page.values.write(position % kPageTokens, value);
    }
  }

  std::vector<Tile> tiles() const {
    std::vector<Tile> tiles;
    for (const NinferSequence& sequence : used_sequences(op_.batch)) {
      int dense_rows = 0;
      while (dense_rows < sequence.rows && !is_sparse(sequence.first_row + dense_rows)) dense_rows++;
      for (int head = 0; head < op_.kv_heads; head++) {
        for (int first = 0, queries; first < sequence.rows * group_; first += queries) {
          const int end_row = std::max(dense_rows, first / group_ + 1);
          queries = std::min(kPrefillVectors * kLanes, end_row * group_ - first);
          for (int split = 0; split < splits_; split++) tiles.push_back({&sequence, head, first, queries, split});
        }
      }
    }
    return tiles;
  }

  template <class Softmax>
  void attend(const Tile& tile) const {
    const auto row_of = [&](int query) { return tile.sequence->first_row + (tile.first_query + query) / group_; };
    const auto head_of = [&](int query) { return tile.kv_head * group_ + (tile.first_query + query) % group_; };

    Softmax softmax(size_);
    for (int q = 0; q < tile.queries; q++) {
      float query[kLargestHead];
      prepare(projected(row_of(q), query_column(op_, head_of(q))), op_.query_norm, row_of(q), query);
      for (int i = 0; i < size_; i++) query[i] *= op_.scale;
      softmax.set_query(q, query, reach_of(*tile.sequence, row_of(q)));
    }

    const bool sparse = is_sparse(row_of(0));
    const int slot = tile.sequence->slot;
    alignas(Floats) NinferBf16 gathered[2 * kPageTokens * kLargestHead];
    // Tokens that no query sees are left out, not masked: they may be NaN, which a weight of 0 would not cancel.
    const int begin = reach_of(*tile.sequence, row_of(0)).first;
    const int end = reach_of(*tile.sequence, row_of(tile.queries - 1)).last + 1;
    const int skipped = begin / kPageTokens, pages = ceil_div(end, kPageTokens) - skipped;
    for (int index = pages * tile.split / splits_; index < pages * (tile.split + 1) / splits_; index++) {
      const int page_start = (skipped + index) * kPageTokens, first = std::max(page_start, begin);
      const int next = std::min(page_start + kPageTokens, end);
      const Page page =
          sparse ? gather(row_of(0), tile.kv_head, first, next, gathered) : page_of(slot, first, tile.kv_head);
      softmax.add_page(page, first, next - first, sparse ? page : page_of(slot, std::min(next, end - 1), tile.kv_head));
    }

    for (int q = 0; q < tile.queries; q++) {
      Part part = softmax.part(q);
      if (is_split()) {
        parts_of(row_of(q), head_of(q))[tile.split] = part;
      } else {
        write(row_of(q), head_of(q), part);
      }
    }
  }

  bool is_split() const { return splits_ > 1; }

  void merge(int row) const {
    if (op_.batch.rows[row].slot < 0) return;
    for (int head = 0; head < op_.query_heads; head++) {
      Part whole;
      for (const Part& part : parts_of(row, head))
        whole.largest_score = std::max(whole.largest_score, part.largest_score);
      for (const Part& part : parts_of(row, head)) {
        const float fade = std::exp(part.largest_score - whole.largest_score);
        whole.total_weight += fade * part.total_weight;
        for (int i = 0; i < size_; i++) whole.weighted_values[i] += fade * part.weighted_values[i];
      }
      write(row, head, whole);
    }
  }

 private:
  const NinferBf16* projected(int64_t row, int column) const {
    return op_.projected + row * op_.projected_stride + column;
  }

  Page page_of(int64_t slot, int position, int kv_head) const {
    const int index = position / kPageTokens;
    const int64_t page_offset =
        op_.ring_pages ? slot * op_.slot_bytes + index % op_.ring_pages * op_.page_bytes
                       : op_.batch.page_tables[slot * op_.batch.page_table_stride + index] * op_.page_bytes;
    const int key_bytes = kv_bytes(op_.key_format, size_), value_bytes = kv_bytes(op_.value_format, size_);
    return page_at(advance_bytes(op_.pages, page_offset + kv_head * (key_bytes + value_bytes)));
  }

  Page page_at(void* keys) const {
    return {{keys, op_.key_format, size_},
            {advance_bytes(keys, kv_bytes(op_.key_format, size_)), op_.value_format, size_}};
  }

  // Such a row numbers its keys as if the selected blocks, and then the incomplete one, lay end to end.
  bool is_sparse(int row) const { return op_.selected && !selects_all(op_, op_.batch.rows[row].position); }

  // Makes a page of a sparse row's keys from `first` to `end`.
  Page gather(int64_t row, int kv_head, int first, int end, void* memory) const {
    const NinferRow& own = op_.batch.rows[row];
    const Page page = page_at(memory);
    for (int key = first; key < end; key += NINFER_BLOCK_TOKENS) {
      const int place = key / NINFER_BLOCK_TOKENS;
      const int block = place < op_.budget ? op_.selected[row * op_.budget + place] : complete_blocks(own.position);
      const int position = block * NINFER_BLOCK_TOKENS;
      const Page source = page_of(own.slot, position, kv_head);
      page.keys.copy_tokens(key - first, source.keys, position % kPageTokens);
      page.values.copy_tokens(key - first, source.values, position % kPageTokens);
    }
    return page;
  }

  Reach reach_of(const NinferSequence& sequence, int row) const {
    const int position = op_.batch.rows[row].position, farthest = op_.window ? op_.window - 1 : INT32_MAX;
    if (is_sparse(row)) return {0, position - (complete_blocks(position) - op_.budget) * NINFER_BLOCK_TOKENS};
    const int later_rows = op_.bidirectional ? sequence.first_row + sequence.rows - 1 - row : 0;
    return {position - std::min(position, farthest), position + std::min(later_rows, farthest)};
  }

  std::span<Part> parts_of(int64_t row, int head) const {
    return {parts_ + (row * op_.query_heads + head) * splits_, size_t(splits_)};
  }

  // Normalises, rotates and spreads a query or a key.
  void prepare(const NinferBf16* source, const float* norm_weight, int row, float* head) const {
    convert(source, size_, head);
    if (norm_weight) rms_normalise(head, norm_weight, size_, op_.eps);
    rotations_[row].turn(head);
    if (spreads_keys(op_)) spread(head, size_);
  }

  void write(int64_t row, int head, Part& whole) const {
    if (spreads_values(op_)) unspread(whole.weighted_values, size_);
    const NinferBf16* gate = projected(row, gate_column(op_, head));
    for (int i = 0; i < size_; i += kLanes) {
      const Floats mean = load(whole.weighted_values + i) / whole.total_weight;
      store(op_.out + (row * op_.query_heads + head) * size_ + i, op_.gated ? mean * sigmoid(load(gate + i)) : mean);
    }
  }

  const NinferAttention op_;
  const int size_, group_, splits_;
  Rotation* const rotations_;  // [rows]
  Part* const parts_;          // [rows, query_heads, splits]
};

}  // namespace

int64_t scratch_bytes(const NinferAttention& op, int threads) {
  const int64_t splits = split_count(op, threads);
  return rotation_bytes(op) + (splits > 1 ? splits * op.batch.row_count * op.query_heads * sizeof(Part) : 0);
}

void run(const NinferAttention& op, Context context) {
  const Attention attention(op, context);
  context.pool.for_each(op.batch.row_count, [&](int row) { attention.append(row); });
  const std::vector<Tile> tiles = attention.tiles();
  context.pool.for_each(tiles.size(), [&](int index) {
    const Tile& tile = tiles[index];
    if (tile.queries == 1) return attention.attend<NarrowSoftmax<1>>(tile);
    if (tile.queries == 2) return attention.attend<NarrowSoftmax<2>>(tile);
    if (tile.queries == 3) return attention.attend<NarrowSoftmax<3>>(tile);
    if (tile.queries == 4) return attention.attend<NarrowSoftmax<4>>(tile);
    if (tile.queries <= kLanes) return attention.attend<WideSoftmax<1>>(tile);
    if (tile.queries <= 2 * kLanes) return attention.attend<WideSoftmax<2>>(tile);
    attention.attend<WideSoftmax<kPrefillVectors>>(tile);
  });
  if (attention.is_split()) context.pool.for_each(op.batch.row_count, [&](int row) { attention.merge(row); });
}

}  // namespace ninfer::cpu::NINFER_ISA
