// Gated DeltaNet, token by token: S = decay * S + beta * (v - decay * S k) k^T, and out = norm(S q) * silu(z).
//
// Bound:    the L2 cache, which holds a head's state. A prefill spends 1% of its arithmetic here, so it is not chunked.
// Mapping:  a thread takes one value head of one sequence. Lanes are key dimensions.
// Ordering: heads share the convolution's inputs, so the ring is written only when all of them are done.
#include <algorithm>

#include "kernels.h"

namespace ninfer::cpu::NINFER_ISA {
namespace {

constexpr int kSize = NINFER_DELTA_HEAD_SIZE;
using Head = float[kSize];

int channel_count(const NinferDeltaRule& op) { return (2 * op.key_heads + op.value_heads) * kSize; }

const NinferBf16* projected_row(const NinferDeltaRule& op, const NinferSequence& sequence, int position) {
  return op.projected + int64_t(sequence.first_row + position - sequence.start) * op.projected_stride;
}

NinferBf16* ring_row(const NinferDeltaRule& op, const NinferSequence& sequence, int position) {
  return advance_bytes(op.conv_ring, sequence.slot * op.slot_bytes) + position % op.conv_ring_rows * channel_count(op);
}

// `head` counts through the heads of q, then k, then v.
void convolve(const NinferDeltaRule& op, const NinferSequence& sequence, int position, int head, Head& out) {
  std::fill_n(out, kSize, 0.f);
  for (int tap = 0; tap < NINFER_CONV_WIDTH; tap++) {
    const int source = position + tap - (NINFER_CONV_WIDTH - 1);
    if (source < 0) continue;
    const NinferBf16* row =
        source < sequence.start ? ring_row(op, sequence, source) : projected_row(op, sequence, source);
    const float* weights = op.conv_weight + tap * channel_count(op) + head * kSize;
    for (int i = 0; i < kSize; i += kLanes) {
      store(out + i, load(out + i) + load(weights + i) * load(row + head * kSize + i));
    }
  }
  for (int i = 0; i < kSize; i += kLanes) store(out + i, silu(load(out + i)));
}

void scale_to_length(Head& values, float length) {
  const float factor = length / std::sqrt(dot(values, values, kSize) + 1e-6f);
  for (float& value : values) value *= factor;
}

void advance(Head* state, const Head& q, const Head& k, const Head& v, float decay, float beta, Head& out) {
  // The new state's product with q follows from the old one's, so no sum waits for the update.
  const float overlap = dot(q, k, kSize);
  for (int row = 0; row < kSize; row++) {
    const float change = beta * (v[row] - decay * dot(state[row], k, kSize));
    out[row] = decay * dot(state[row], q, kSize) + change * overlap;
    for (int i = 0; i < kSize; i += kLanes) store(state[row] + i, decay * load(state[row] + i) + change * load(k + i));
  }
}

void run_head(const NinferDeltaRule& op, const NinferSequence& sequence, int head) {
  Head* state = reinterpret_cast<Head*>(advance_bytes(op.state, sequence.slot * op.slot_bytes)) + head * kSize;
  if (sequence.start == 0) std::memset(state, 0, kSize * sizeof(Head));
  const int key_head = head / (op.value_heads / op.key_heads);
  for (int index = 0; index < sequence.rows; index++) {
    const int position = sequence.start + index;
    alignas(Floats) Head q, k, v, out;
    convolve(op, sequence, position, key_head, q);
    convolve(op, sequence, position, op.key_heads + key_head, k);
    convolve(op, sequence, position, 2 * op.key_heads + head, v);
    scale_to_length(q, 1.f / std::sqrt(float(kSize)));
    scale_to_length(k, 1.f);

    const NinferBf16* z = projected_row(op, sequence, position) + channel_count(op);
    const NinferBf16* a = z + op.value_heads * kSize;
    const NinferBf16* b = a + op.value_heads;
    const float decay = std::exp(-op.decay_rate[head] * softplus(to_float(a[head]) + op.dt_bias[head]));
    advance(state, q, k, v, decay, 1.f / (1.f + std::exp(-to_float(b[head]))), out);

    rms_normalise(out, op.norm_weight, kSize, op.eps);
    NinferBf16* target = op.out + (int64_t(sequence.first_row + index) * op.value_heads + head) * kSize;
    for (int i = 0; i < kSize; i += kLanes) store(target + i, load(out + i) * silu(load(z + head * kSize + i)));
  }
}

}  // namespace

void run(const NinferDeltaRule& op, Context context) {
  context.pool.for_each(op.batch.sequence_count * op.value_heads, [&](int index) {
    const NinferSequence& sequence = op.batch.sequences[index / op.value_heads];
    if (sequence.rows) run_head(op, sequence, index % op.value_heads);
  });
  context.pool.for_each(op.batch.sequence_count, [&](int index) {
    const NinferSequence& sequence = op.batch.sequences[index];
    const int end = sequence.start + sequence.rows;
    for (int position = end - std::min(sequence.rows, op.conv_ring_rows); position < end; position++) {
      std::copy_n(projected_row(op, sequence, position), channel_count(op), ring_row(op, sequence, position));
    }
  });
}

}  // namespace ninfer::cpu::NINFER_ISA
