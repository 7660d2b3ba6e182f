// The indexer of sparse attention: makes queries and block keys, scores the blocks, and selects the best.
//
// Bound:    memory when decoding, arithmetic in a prefill.
// Mapping:  a thread takes a few rows of a sequence through the pages, whose keys are the lanes. Decoding splits the
//           pages too. Scores are never stored: each row keeps its best blocks for each split.
// Promise:  a row's selection depends neither on the other rows nor on the threads.
// Ordering: a long step overwrites the raw keys that its first rows read, so the ring is written after them.
#include <algorithm>

#include "../common/lanes.h"
#include "kernels.h"
#include "rotation.h"
#include "softmax.h"

namespace ninfer::cpu::NINFER_ISA {
namespace {

// The best blocks so far. It prunes only when it is full, so a block costs a constant time.
class BestBlocks {
 public:
  explicit BestBlocks(int budget) : budget_(budget) {}

  // Scores are never negative, so their bits sort as they do.
  void offer(float score, int block) { offer(uint64_t(std::bit_cast<uint32_t>(score)) << 32 | ~uint32_t(block)); }

  void absorb(const BestBlocks& other) {
    for (int i = 0; i < other.count_; i++) offer(other.ranks_[i]);
  }

  void write(int32_t* selected) {
    prune();
    std::transform(ranks_, ranks_ + count_, selected, [](uint64_t rank) { return ~uint32_t(rank); });
    std::sort(selected, selected + count_);
  }

 private:
  void offer(uint64_t rank) {
    if (rank <= cut_) return;
    ranks_[count_++] = rank;
    if (count_ == 2 * budget_) prune();
  }

  void prune() {
    if (count_ <= budget_) return;
    std::nth_element(ranks_, ranks_ + budget_ - 1, ranks_ + count_, std::greater());
    count_ = budget_;
    cut_ = ranks_[budget_ - 1];
  }

  int budget_, count_ = 0;
  uint64_t cut_ = 0;
  uint64_t ranks_[2 * NINFER_MOST_SELECTED];
};

class Indexer {
 public:
  // Some rows of one sequence, and a share of its pages.
  struct Share {
    int first_row, rows, split;
  };

  Indexer(const NinferIndex& op, Context context)
      : op_(op), splits_(splits(op, context.pool.threads())), best_(static_cast<BestBlocks*>(context.scratch)) {}

  static int splits(const NinferIndex& op, int threads) {
    return op.batch.width ? ceil_div(2 * threads, op.batch.sequence_count) : 1;
  }

  void make_block_key(int index) const {
    constexpr int kEarlier = NINFER_BLOCK_TOKENS - 1;
    const NinferRow& row = op_.batch.rows[index];
    if (row.slot < 0 || row.position % NINFER_BLOCK_TOKENS != kEarlier) return;
    NinferRow first = row;
    first.position -= kEarlier;
    std::copy_n(raw_key(index, kEarlier).lags, 3, first.lags);
    alignas(Floats) float mean[kSize] = {};
    for (int back = kEarlier; back >= 0; back--) {
      const NinferRawKey raw = raw_key(index, back);
      for (int i = 0; i < kSize; i += kLanes) store(mean + i, load(mean + i) + load(raw.key + i) / (kEarlier + 1.f));
    }
    const int block = row.position / NINFER_BLOCK_TOKENS;
    finish_head(mean, op_.key_norm, Rotation(op_, first),
                page(row.slot, block / kPageBlocks) + block % kPageBlocks * kSize);
  }

  void keep_raw_key(int index) const {
    const NinferRow& row = op_.batch.rows[index];
    if (row.slot >= 0 && !is_displaced(op_.batch, index, op_.ring_rows))
      kept(row.slot, row.position) = raw_key(index, 0);
  }

  std::vector<Share> shares() const {
    std::vector<Share> shares;
    for (const NinferSequence& sequence : used_sequences(op_.batch)) {
      for (int first = 0; first < sequence.rows; first += kShareRows) {
        for (int split = 0; split < splits_; split++) {
          shares.push_back({sequence.first_row + first, std::min(kShareRows, sequence.rows - first), split});
        }
      }
    }
    return shares;
  }

  void score(const Share& share) const {
    const NinferRow* rows = op_.batch.rows + share.first_row;
    for (int r = 0; r < share.rows; r++) new (&best(share.first_row + r, share.split)) BestBlocks(op_.budget);
    if (selects_all(op_, rows[share.rows - 1].position)) return;
    alignas(Floats) float queries[kShareRows][kHeads][kSize] = {};
    for (int r = 0; r < share.rows; r++) make_queries(share.first_row + r, queries[r]);

    const int pages = ceil_div(complete_blocks(rows[share.rows - 1].position), kPageBlocks);
    for (int number = pages * share.split / splits_; number < pages * (share.split + 1) / splits_; number++) {
      Floats keys[kSize][kVectors], products[kShareRows * kHeads][kVectors];
      read_transposed(page(rows->slot, number), keys);
      std::memset(products, 0, round_up(share.rows * kHeads, 8) * sizeof *products);
      add_products(&queries[0][0][0], kSize, 1, keys, kSize, products, share.rows * kHeads);
      for (int r = 0; r < share.rows; r++) {
        Floats scores[kVectors] = {};
        for (int head = 0; head < kHeads; head++) {
          for (int v = 0; v < kVectors; v++) scores[v] += max(products[r * kHeads + head][v], Floats{});
        }
        BestBlocks& own = best(share.first_row + r, share.split);
        const int first = number * kPageBlocks,
                  count = std::min(kPageBlocks, complete_blocks(rows[r].position) - first);
        for (int i = 0; i < count; i++) own.offer(scores[i / kLanes][i % kLanes], first + i);
      }
    }
  }

  void select(int64_t index) const {
    const NinferRow& row = op_.batch.rows[index];
    if (row.slot < 0) return;
    int32_t* selected = op_.selected + index * op_.budget;
    if (selects_all(op_, row.position)) return std::iota(selected, selected + complete_blocks(row.position), 0);
    for (int split = 1; split < splits_; split++) best(index, 0).absorb(best(index, split));
    best(index, 0).write(selected);
  }

 private:
  static constexpr int kSize = NINFER_INDEX_HEAD_SIZE, kHeads = NINFER_INDEX_HEADS;
  static constexpr int kVectors = kPageBlocks / kLanes, kShareRows = 16;

  NinferBf16* page(int64_t slot, int number) const {
    return advance_bytes(op_.pages,
                         op_.batch.page_tables[slot * op_.batch.page_table_stride + number] * op_.page_bytes);
  }

  NinferRawKey& kept(int slot, int position) const {
    return advance_bytes(op_.ring, slot * op_.slot_bytes)[position % op_.ring_rows];
  }

  BestBlocks& best(int64_t index, int split) const { return best_[index * splits_ + split]; }

  // Of the token `back` places before a row's.
  NinferRawKey raw_key(int64_t index, int back) const {
    const NinferRow* row = op_.batch.rows + index;
    if (!is_in_batch(op_.batch, index, back)) return kept(row->slot, row->position - back);
    NinferRawKey raw{};
    std::copy_n(op_.projected + (index - back) * op_.projected_stride + (op_.selected ? kHeads * kSize : 0), kSize,
                raw.key);
    std::copy_n(row[-back].lags, 3, raw.lags);
    return raw;
  }

  void finish_head(float* head, const float* norm_weight, const Rotation& rotation, NinferBf16* rounded) const {
    rms_normalise(head, norm_weight, kSize, op_.eps);
    rotation.turn(head);
    convert(head, kSize, rounded);
  }

  void make_queries(int64_t index, float (&queries)[kHeads][kSize]) const {
    const Rotation rotation(op_, op_.batch.rows[index]);
    for (int head = 0; head < kHeads; head++) {
      NinferBf16 rounded[kSize];
      convert(op_.projected + index * op_.projected_stride + head * kSize, kSize, queries[head]);
      finish_head(queries[head], op_.query_norm, rotation, rounded);
      convert(rounded, kSize, queries[head]);
    }
  }

  [[gnu::flatten]] static void read_transposed(const NinferBf16* page, Floats (&keys)[kSize][kVectors]) {
    for (int v = 0; v < kVectors; v++) {
      for (int first = 0; first < kSize; first += kLanes) {
        Floats square[kLanes];
        for (int i = 0; i < kLanes; i++) square[i] = load(page + (v * kLanes + i) * kSize + first);
        transpose(square);
        for (int i = 0; i < kLanes; i++) keys[first + i][v] = square[i];
      }
    }
  }

  const NinferIndex op_;
  const int splits_;
  BestBlocks* const best_;  // [rows, splits]
};

}  // namespace

int64_t scratch_bytes(const NinferIndex& op, int threads) {
  return op.selected ? sizeof(BestBlocks) * op.batch.row_count * Indexer::splits(op, threads) : 0;
}

void run(const NinferIndex& op, Context context) {
  const Indexer indexer(op, context);
  context.pool.for_each(op.batch.row_count, [&](int row) { indexer.make_block_key(row); });
  context.pool.for_each(op.batch.row_count, [&](int row) { indexer.keep_raw_key(row); });
  if (!op.selected) return;
  const std::vector<Indexer::Share> shares = indexer.shares();
  context.pool.for_each(shares.size(), [&](int index) { indexer.score(shares[index]); });
  context.pool.for_each(op.batch.row_count, [&](int row) { indexer.select(row); });
}

}  // namespace ninfer::cpu::NINFER_ISA
