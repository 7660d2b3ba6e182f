// The n-gram embedding: hashing, decoding the table's records, and adding to the streams.
//
// Mapping:  a thread hashes a row, decodes a record, or takes one stream of one row.
// Ordering: a long step overwrites the ring's rows that its first ones read, so the ring is written last.
#include "../common/ngrams.h"

#include "kernels.h"
#include "minifloats.h"
#include "residual.h"

namespace ninfer::cpu::NINFER_ISA {
namespace {

// The values from `first` on, before the shard's factor.
Floats decode_record(const NinferLookUp& op, const uint8_t* record, int first) {
  if (op.format == NINFER_RECORD_BF16) return load(reinterpret_cast<const NinferBf16*>(record) + first);
  if (op.format == NINFER_RECORD_FP8) return decode_e4m3(load_widened(record + first) << 24);
  const Words codes = load_nibbles(record + first / 2) & 15;
  Floats values;
  for (int lane = 0; lane < kLanes; lane++) values[lane] = op.code_values[codes[lane]];
  return values * decode_e4m3(Words{} + (uint32_t(record[op.width / 2 + first / 16]) << 24));
}

// One stream of one row.
class NgramStream {
 public:
  NgramStream(const NinferAddNgrams& op, void* scratch, int index)
      : op_(op),
        width_(op.streams.width),
        channels_(NINFER_STREAMS * width_),
        column_(index % NINFER_STREAMS * width_),
        index_(index / NINFER_STREAMS),
        row_(op.batch.rows[index_]),
        values_(op.streams.values + index_ * channels_ + column_),
        input_(static_cast<NinferBf16*>(scratch) + index_ * channels_ + column_) {}

  bool is_padding() const { return row_.slot < 0; }

  void add_gated_value() const {
    alignas(Floats) float key[NINFER_WIDEST_STREAM], query[NINFER_WIDEST_STREAM], gated[NINFER_WIDEST_STREAM];
    const NinferBf16* projected = op_.projected + index_ * op_.projected_stride;
    convert(projected + column_, width_, key);
    rms_normalise(key, op_.key_norm + column_, width_, op_.eps);
    write_whole_norm(values_, op_.query_norm + column_, width_, op_.eps, query);
    const float match = dot(key, query, width_) / std::sqrt(float(width_));
    const Floats gate = sigmoid(splat(((match > 0) - (match < 0)) * std::sqrt(std::max(std::abs(match), 1e-6f))));
    for (int i = 0; i < width_; i += kLanes) {
      store(gated + i, load(projected + channels_ + i) * gate);
      store(values_ + i, load(values_ + i) + load(gated + i));
    }
    write_whole_norm(gated, op_.conv_norm + column_, width_, op_.eps, input_);
  }

  void add_convolution() const {
    const NinferBf16* taps[NINFER_CONV_WIDTH];
    for (int tap = 0; tap < NINFER_CONV_WIDTH; tap++)
      taps[tap] = input(NINFER_NGRAM_REACH - tap * NINFER_NGRAM_DILATION);
    for (int i = 0; i < width_; i += kLanes) {
      Floats sum{};
      for (int tap = 0; tap < NINFER_CONV_WIDTH; tap++) {
        if (taps[tap]) sum += load(op_.conv_weight + tap * channels_ + column_ + i) * load(taps[tap] + i);
      }
      store(values_ + i, load(values_ + i) + silu(sum));
    }
  }

  void keep_input() const {
    if (!is_displaced(op_.batch, index_, op_.ring_rows)) std::copy_n(input_, width_, kept(row_.position));
  }

 private:
  NinferBf16* kept(int position) const {
    return advance_bytes(op_.ring, row_.slot * op_.slot_bytes) + position % op_.ring_rows * channels_ + column_;
  }

  // Null before position 0.
  const NinferBf16* input(int back) const {
    if (back > row_.position) return nullptr;
    return is_in_batch(op_.batch, index_, back) ? input_ - back * channels_ : kept(row_.position - back);
  }

  const NinferAddNgrams& op_;
  const int width_, channels_, column_;
  const int64_t index_;
  const NinferRow& row_;
  float* const values_;
  NinferBf16* const input_;  // the convolution's, in scratch
};

}  // namespace

void run(const NinferHashNgrams& op, Context context) {
  context.pool.for_each(op.batch.row_count, [&](int64_t row) {
    for (int head = 0; head < op.heads; head++)
      op.entries[row * op.heads + head] = ngram_entry(op, op.batch.rows[row], head);
  });
}

void run(const NinferLookUp& op, Context context) {
  context.pool.for_each(op.count, [&](int64_t index) {
    const int64_t entry = op.entries[index];
    NinferBf16* out = op.out + index * op.width;
    if (entry < 0) return void(std::fill_n(out, op.width, 0));
    const uint8_t* record = op.records + (op.fetched ? index : entry) * op.record_bytes;
    const float factor = op.shard_factors[entry / op.shard_entries];
    for (int i = 0; i < op.width; i += kLanes) store(out + i, decode_record(op, record, i) * factor);
  });
}

int64_t scratch_bytes(const NinferAddNgrams& op, int) {
  return sizeof(NinferBf16) * op.streams.rows * NINFER_STREAMS * op.streams.width;
}

void run(const NinferAddNgrams& op, Context context) {
  for (const auto pass : {&NgramStream::add_gated_value, &NgramStream::add_convolution, &NgramStream::keep_input}) {
    context.pool.for_each(op.streams.rows * NINFER_STREAMS, [&](int index) {
      const NgramStream stream(op, context.scratch, index);
      if (!stream.is_padding()) (stream.*pass)();
    });
  }
}

}  // namespace ninfer::cpu::NINFER_ISA
