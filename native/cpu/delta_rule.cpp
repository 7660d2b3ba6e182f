// Gated DeltaNet, token by token: S = decay * S + beta * (v - decay * S k) k^T, and out = norm(S q) * silu(z).
//
// Bound:    the L2 cache, which holds a head's state. A prefill spends 1% of its arithmetic here, so it is not chunked.
// Mapping:  a thread takes one value head of one sequence. Lanes are key dimensions.
// Promise:  only apply() changes a state, so replaying an update gives the bits that computing it gave.
// Ordering: heads share the convolution's inputs, so the ring is written only when all of them are done.
#include <algorithm>

#include "../common/lanes.h"
#include "kernels.h"
#include "minifloats.h"

namespace ninfer::cpu::NINFER_ISA {
namespace {

constexpr int kSize = NINFER_DELTA_HEAD_SIZE;
using Head = float[kSize];

int channel_count(const NinferDeltaRule& op) { return (2 * op.key_heads + op.value_heads) * kSize; }

const NinferBf16* projected_row(const NinferDeltaRule& op, const NinferSequence& sequence, int position) {
  return op.projected + int64_t(sequence.first_row + position - sequence.start) * op.projected_stride;
}

NinferBf16* ring_row(const NinferDeltaRule& op, int slot, int position) {
  return advance_bytes(op.conv_ring, slot * op.slot_bytes) + position % op.conv_ring_rows * channel_count(op);
}

const NinferBf16* input_row(const NinferDeltaRule& op, const NinferSequence& sequence, int position) {
  return position < sequence.start ? ring_row(op, sequence.slot, position) : projected_row(op, sequence, position);
}

// `head` counts through the heads of q, then k, then v.
void convolve(const NinferDeltaRule& op, const NinferSequence& sequence, int position, int head, Head& out) {
  std::fill_n(out, kSize, 0.f);
  for (int tap = 0; tap < NINFER_CONV_WIDTH; tap++) {
    const int source = position + tap - (NINFER_CONV_WIDTH - 1);
    if (source < 0) continue;
    const NinferBf16* row = input_row(op, sequence, source);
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

// Spelled out, because the compiler could fuse either product, and not the same one everywhere.
float multiply_add(float a, float b, float c) {
#ifdef FP_FAST_FMAF
  return std::fma(a, b, c);
#else
  return a * b + c;
#endif
}

void apply(const NinferDeltaUpdate& update, Head* __restrict state) {
  for (int v = 0; v < kSize; v++) {
    for (int k = 0; k < kSize; k++)
      state[v][k] = multiply_add(update.value[v], update.key[k], update.decay * state[v][k]);
  }
}

// Writes one row's output, and returns what the row does to the state.
NinferDeltaUpdate run_row(const NinferDeltaRule& op, const NinferSequence& sequence, int index, int head,
                          const Head* state) {
  const int position = sequence.start + index, key_head = head / (op.value_heads / op.key_heads);
  NinferDeltaUpdate update{};
  alignas(Floats) Head q, v, out;
  convolve(op, sequence, position, key_head, q);
  convolve(op, sequence, position, op.key_heads + key_head, update.key);
  convolve(op, sequence, position, 2 * op.key_heads + head, v);
  scale_to_length(q, 1.f / std::sqrt(float(kSize)));
  scale_to_length(update.key, 1.f);

  const NinferBf16* z = projected_row(op, sequence, position) + channel_count(op);
  const NinferBf16* a = z + op.value_heads * kSize;
  const NinferBf16* b = a + op.value_heads;
  const float beta = 1.f / (1.f + std::exp(-to_float(b[head])));
  update.decay = std::exp(-op.decay_rate[head] * softplus(to_float(a[head]) + op.dt_bias[head]));

  // The new state's product with q follows from the old one's.
  const float overlap = dot(q, update.key, kSize);
  for (int row = 0; row < kSize; row++) {
    update.value[row] = beta * (v[row] - update.decay * dot(state[row], update.key, kSize));
    out[row] = update.decay * dot(state[row], q, kSize) + update.value[row] * overlap;
  }

  rms_normalise(out, op.norm_weight, kSize, op.eps);
  NinferBf16* target = op.out + (int64_t(sequence.first_row + index) * op.value_heads + head) * kSize;
  for (int i = 0; i < kSize; i += kLanes) {
    const Floats gate = load(z + head * kSize + i);
    store(target + i, load(out + i) * (op.sigmoid_gate ? sigmoid(gate) : silu(gate)));
  }
  return update;
}

void read_state(const void* stored, int format, Head* state) {
  if (format == NINFER_STATE_FP32) return void(std::memcpy(state, stored, kSize * sizeof(Head)));
  const uint16_t* codes = static_cast<const uint16_t*>(stored);
  for (int v = 0; v < kSize; v++) {
    for (int k = 0; k < kSize; k += kLanes, codes += kLanes) {
      store(state[v] + k, format == NINFER_STATE_FP16 ? decode_fp16(load_widened(codes)) : load(codes));
    }
  }
}

void write_state(const Head* state, int format, void* stored) {
  if (format == NINFER_STATE_FP32) return void(std::memcpy(stored, state, kSize * sizeof(Head)));
  uint16_t* codes = static_cast<uint16_t*>(stored);
  for (int v = 0; v < kSize; v++) {
    for (int k = 0; k < kSize; k += kLanes, codes += kLanes) {
      const Floats values = load(state[v] + k);
      store_narrowed(codes, format == NINFER_STATE_FP16 ? Fp16::encode(values) : encode_bf16(values));
    }
  }
}

void run_head(const NinferDeltaRule& op, const NinferSequence& sequence, NinferMark mark, int head) {
  const auto recorded = [&](int index) -> NinferDeltaUpdate& {
    return advance_bytes(op.updates, sequence.slot * op.slot_bytes)[index * op.value_heads + head];
  };
  const int64_t state_bytes = kSize * sizeof(Head) / (op.state_format == NINFER_STATE_FP32 ? 1 : 2);
  void* stored = advance_bytes(op.state, sequence.slot * op.slot_bytes + head * state_bytes);
  alignas(Floats) Head state[kSize];
  const int unsettled = sequence.start && op.batch.width ? sequence.unsettled : 0;
  if (sequence.start == 0) {
    std::memset(state, 0, sizeof state);
  } else {
    read_state(stored, op.state_format, state);
  }
  for (int index = 0; index < unsettled; index++) apply(recorded(index), state);

  const bool has_drafts = op.batch.width > 1, rows_count = !has_drafts && !sequence.held;
  if (!rows_count && (unsettled || sequence.start == 0)) write_state(state, op.state_format, stored);
  for (int index = 0; index < sequence.rows; index++) {
    const NinferDeltaUpdate update = run_row(op, sequence, index, head, state);
    apply(update, state);
    if (has_drafts) recorded(index) = update;
    if (index + 1 == mark.rows) {
      void* spare = advance_bytes(op.state, mark.slot * op.slot_bytes + head * state_bytes);
      write_state(state, op.state_format, spare);
      read_state(spare, op.state_format, state);
    }
  }
  if (rows_count) write_state(state, op.state_format, stored);
}

// Copies the inputs of the positions from `first` up to `end` to a slot's ring.
void keep_inputs(const NinferDeltaRule& op, const NinferSequence& sequence, int first, int end, int slot) {
  for (int position = first; position < end; position++) {
    std::copy_n(input_row(op, sequence, position), channel_count(op), ring_row(op, slot, position));
  }
}

}  // namespace

void run(const NinferDeltaRule& op, Context context) {
  context.pool.for_each(op.batch.sequence_count * op.value_heads, [&](int index) {
    const NinferSequence& sequence = op.batch.sequences[index / op.value_heads];
    if (sequence.rows) run_head(op, sequence, mark_of(op.marks, index / op.value_heads), index % op.value_heads);
  });
  context.pool.for_each(op.batch.sequence_count, [&](int index) {
    const NinferSequence& sequence = op.batch.sequences[index];
    if (sequence.rows == 0) return;
    if (const NinferMark mark = mark_of(op.marks, index); mark.rows) {  // first, since it may need the ring's old rows
      const int end = sequence.start + mark.rows;
      keep_inputs(op, sequence, std::max(end - (NINFER_CONV_WIDTH - 1), 0), end, mark.slot);
    }
    const int end = sequence.start + sequence.rows;
    keep_inputs(op, sequence, end - std::min(sequence.rows, op.conv_ring_rows), end, sequence.slot);
  });
}

}  // namespace ninfer::cpu::NINFER_ISA
