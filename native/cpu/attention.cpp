// out = softmax(q * K^T) * V * sigmoid(gate), over the keys in reach, after appending this step's keys and values.
//
// Bound:    memory when decoding, arithmetic in a prefill.
// Mapping:  the queries of a sequence that share a KV head are numbered by row, then head. A thread takes a tile of
//           them, one query to a lane, through the pages, so the running softmax never looks across lanes. Decoding
//           has too few tiles for the threads, so it splits the pages too and merges the parts from scratch.
#include <algorithm>
#include <span>

#include "kernels.h"
#include "kv_block.h"

namespace ninfer::cpu::NINFER_ISA {
namespace {

constexpr int kPageTokens = NINFER_PAGE_TOKENS;
constexpr int kLargestHead = 256;
constexpr int kPrefillVectors = 3;
constexpr float kNoScore = -0x1p127f;  // finite, so that the difference of two is not NaN

// One query's attention over some of its pages.
struct Part {
  float largest_score = kNoScore;
  float total_weight = 0;
  float weighted_values[kLargestHead] = {};
};

struct Tile {
  const NinferSequence* sequence;
  int kv_head;
  int first_query;
  int queries;
  int split;
};

// The positions of the keys that a query sees.
struct Reach {
  int first, last;
};

// One KV head's part of a page.
struct Page {
  KvBlock keys, values;
};

// The turn of each rotary pair at one position.
struct Rotation {
  float cosines[kLargestHead / 2], sines[kLargestHead / 2];
};

int split_count(const NinferAttention& op, int threads) {
  return op.batch.width ? ceil_div(2 * threads, op.kv_heads) : 1;
}

int64_t rotation_bytes(const NinferAttention& op) { return op.batch.row_count * sizeof(Rotation); }

// sums[i] += the sum over k of a[i * i_stride + k * k_stride] * b[k]: both of attention's products.
template <int kVectors>
void add_products(const float* a, int i_stride, int k_stride, const Floats (*b)[kVectors], int depth,
                  Floats (*sums)[kVectors], int count) {
  constexpr int kRows = kVectors == 1 || kRegisters == 32 ? 8 : 4;
  for (int first = 0; first < count; first += kRows) {
    Floats tile[kRows][kVectors];
    for (int i = 0; i < kRows; i++) {
      for (int v = 0; v < kVectors; v++) tile[i][v] = sums[first + i][v];
    }
    for (int k = 0; k < depth; k++) {
      for (int i = 0; i < kRows; i++) {
        for (int v = 0; v < kVectors; v++) tile[i][v] += a[(first + i) * i_stride + k * k_stride] * b[k][v];
      }
    }
    for (int i = 0; i < kRows; i++) {
      for (int v = 0; v < kVectors; v++) sums[first + i][v] = tile[i][v];
    }
  }
}

// The running softmax of kVectors * kLanes queries.
template <int kVectors>
struct Softmax {
  explicit Softmax(int head_size) : size(head_size) { std::fill_n(largest, kVectors, splat(kNoScore)); }

  // Takes in `count` tokens of one page, from position `first` on.
  void add_page(const Page& page, int first, int count) {
    alignas(Floats) float widened[kPageTokens * kLargestHead];
    Floats scores[kPageTokens][kVectors] = {};
    page.keys.read(first % kPageTokens, count, widened);
    std::fill(widened + count * size, widened + round_up(count, 8) * size, 0.f);
    add_products(widened, size, 1, queries, size, scores, count);
    for (int v = 0; v < kVectors; v++) {
      Floats highest = largest[v];
      for (int t = 0; t < count; t++) {
        const Ints seen = (first + t >= first_seen[v]) & (first + t <= last_seen[v]);
        scores[t][v] = seen ? scores[t][v] : splat(-INFINITY);
        highest = max(highest, scores[t][v]);
      }
      const Floats fade = exp(largest[v] - highest);
      largest[v] = highest;
      total[v] *= fade;
      for (int i = 0; i < size; i++) weighted[i][v] *= fade;
      for (int t = 0; t < count; t++) total[v] += scores[t][v] = exp(scores[t][v] - highest);
    }
    page.values.read(first % kPageTokens, count, widened);
    add_products(widened, 1, size, scores, count, weighted, size);
  }

  int size;
  Ints first_seen[kVectors] = {}, last_seen[kVectors] = {};
  Floats queries[kLargestHead][kVectors] = {};
  Floats largest[kVectors];
  Floats total[kVectors] = {};
  Floats weighted[kLargestHead][kVectors] = {};
};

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
    const auto [slot, position, token] = op_.batch.rows[row];
    if (slot < 0 || is_overwritten(row)) return;
    for (int j = 0; j < op_.rotary_pairs; j++) {
      const float angle = float(position) * op_.frequencies[j];
      rotations_[row].cosines[j] = op_.rotary_scale * std::cos(angle);
      rotations_[row].sines[j] = op_.rotary_scale * std::sin(angle);
    }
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
      const int queries = sequence.rows * group_, most = kPrefillVectors * kLanes;
      for (int head = 0; head < op_.kv_heads; head++) {
        for (int first = 0; first < queries; first += most) {
          for (int split = 0; split < splits_; split++) {
            tiles.push_back({&sequence, head, first, std::min(most, queries - first), split});
          }
        }
      }
    }
    return tiles;
  }

  template <int kVectors>
  void attend(const Tile& tile) const {
    const auto row_of = [&](int query) { return tile.sequence->first_row + (tile.first_query + query) / group_; };
    const auto head_of = [&](int query) { return tile.kv_head * group_ + (tile.first_query + query) % group_; };

    Softmax<kVectors> softmax(size_);
    for (int q = 0; q < tile.queries; q++) {
      float query[kLargestHead];
      prepare(projected(row_of(q), query_column(op_, head_of(q))), op_.query_norm, row_of(q), query);
      for (int i = 0; i < size_; i++) softmax.queries[i][q / kLanes][q % kLanes] = query[i] * op_.scale;
      const Reach reach = reach_of(*tile.sequence, row_of(q));
      softmax.first_seen[q / kLanes][q % kLanes] = reach.first;
      softmax.last_seen[q / kLanes][q % kLanes] = reach.last;
    }

    // Tokens that no query sees are left out, not masked: they may be NaN, which a weight of 0 would not cancel.
    const int begin = reach_of(*tile.sequence, row_of(0)).first;
    const int end = reach_of(*tile.sequence, row_of(tile.queries - 1)).last + 1;
    const int skipped = begin / kPageTokens, pages = ceil_div(end, kPageTokens) - skipped;
    for (int index = pages * tile.split / splits_; index < pages * (tile.split + 1) / splits_; index++) {
      const int page_start = (skipped + index) * kPageTokens, first = std::max(page_start, begin);
      softmax.add_page(page_of(tile.sequence->slot, first, tile.kv_head), first,
                       std::min(page_start + kPageTokens, end) - first);
    }

    for (int q = 0; q < tile.queries; q++) {
      const int v = q / kLanes, lane = q % kLanes;
      Part part{softmax.largest[v][lane], softmax.total[v][lane]};
      for (int i = 0; i < size_; i++) part.weighted_values[i] = softmax.weighted[i][v][lane];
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
    void* keys = advance_bytes(op_.pages, page_offset + kv_head * (key_bytes + value_bytes));
    return {{keys, op_.key_format, size_}, {advance_bytes(keys, key_bytes), op_.value_format, size_}};
  }

  // Whether a later row of the same sequence has this row's place in a ring.
  bool is_overwritten(int row) const {
    const int later = row + op_.ring_pages * kPageTokens;
    return op_.ring_pages && later < op_.batch.row_count && op_.batch.rows[later].slot == op_.batch.rows[row].slot;
  }

  Reach reach_of(const NinferSequence& sequence, int row) const {
    const int position = op_.batch.rows[row].position, farthest = op_.window ? op_.window - 1 : INT32_MAX;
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
    const Rotation& rotation = rotations_[row];
    for (int j = 0; j < op_.rotary_pairs; j++) {
      const float low = head[j], high = head[j + op_.rotary_pairs];
      head[j] = low * rotation.cosines[j] - high * rotation.sines[j];
      head[j + op_.rotary_pairs] = high * rotation.cosines[j] + low * rotation.sines[j];
    }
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
    tile.queries <= kLanes ? attention.attend<1>(tile) : attention.attend<kPrefillVectors>(tile);
  });
  if (attention.is_split()) context.pool.for_each(op.batch.row_count, [&](int row) { attention.merge(row); });
}

}  // namespace ninfer::cpu::NINFER_ISA
