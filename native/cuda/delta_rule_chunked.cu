// The gated delta rule in chunks of 32 tokens: for prefill.
//
// With S the state before a chunk, G_i the log-decay summed up to token i, and b the strengths:
//   written = solve * (V - e^G K S)      solve_ij = e^(G_i - G_j) b_j inverse(I + b K K^T below the diagonal)_ij
//   O       = e^G Q S + mix * written    mix_ij   = e^(G_i - G_j) q_i . k_j, for j <= i
//   S      <- e^G_last S + K^T e^(G_last - G) written
//
// Bound:   memory for preparing chunks and for the final norm, which are parallel; latency for the walk between them.
// Mapping: the walk is transposed, so a warp keeps 16 values x 128 keys of the state as FP32 sums, feeds them back as
//          A operands, and needs nothing from other warps. Three chunks are in flight, within 99 KB.
// Marks:   the state exists only between chunks, so a mark ends a chunk, and the next starts from it.
#include "../common/lanes.h"
#include "delta_rule.cuh"
#include "ptx.cuh"

namespace ninfer::cuda {
namespace {

constexpr int kChunk = 32;
constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarp;
constexpr int kBlockValues = kWarps * 16;
constexpr int kBlocksPerHead = kDeltaHead / kBlockValues;
constexpr int kStages = 3;
constexpr int kHeadLanes = kDeltaHead / 8;  // where a lane takes 8 channels of a head

// A row for each token. The padding spreads the rows over the banks, and the walk copies the structs as they are.
template <int kColumns>
struct alignas(16) TokenRows {
  NinferBf16 at[kChunk][kColumns + 8];

  // Tokens as the outputs of a product: matrices 0, 1 are the B operand of 8 tokens, and 2, 3 that of the next 8.
  __device__ void load_by_token(uint32_t (&b)[4], int token, int column) const {
    const int lane = lane_index();
    load_matrices(b, &at[token + lane / 16 * 8 + lane % 8][column + lane / 8 % 2 * 8]);
  }

  __device__ const NinferBf16* square(int token, int column) const {
    return &at[token + lane_index() % 16][column + lane_index() / 16 * 8];
  }
};

struct KeyChunk {
  TokenRows<kDeltaHead> queries, keys;
};

struct Coefficients {
  TokenRows<kChunk> solve, mix;
  float decay_from_start[kChunk];
  float decay_to_end[kChunk];
};

struct ValueChunk {
  Coefficients coefficients;
  TokenRows<kBlockValues> values[kBlocksPerHead];
};

struct Launch {
  DeltaRule op;
  KeyChunk* key_chunks;      // [chunks, key_heads]
  ValueChunk* value_chunks;  // [chunks, value_heads]
};

// Enough for so many rows in so many sequences. Each may have an unfinished chunk at its end, and one at its mark.
__host__ __device__ int chunk_room(const NinferDeltaRule& op, int rows, int sequences) {
  return rows / kChunk + sequences * (op.marks ? 2 : 1);
}

// How a sequence is cut into chunks. Without a mark, they all count as following one at its start.
struct Cuts {
  NinferMark mark;
  int rows;
  int first_chunk;  // in the scratch memory

  __device__ Cuts(const DeltaRule& op, const NinferSequence& sequence, int index)
      : mark(mark_of(op.marks, index)), rows(sequence.rows), first_chunk(chunk_room(op, sequence.first_row, index)) {}

  __device__ int before_mark() const { return ceil_div(mark.rows, kChunk); }
  __device__ int count() const { return before_mark() + ceil_div(rows - mark.rows, kChunk); }

  __device__ int first_token(int index) const {
    return index < before_mark() ? index * kChunk : mark.rows + (index - before_mark()) * kChunk;
  }

  // The chunk has no tokens from here on.
  __device__ int end_token(int index) const { return index < before_mark() ? mark.rows : rows; }
};

// Tokens count from the sequence's first row, so those of earlier steps are negative.
__device__ __forceinline__ const NinferBf16* input_row(const DeltaRule& op, const NinferSequence& sequence, int token) {
  return token < 0 ? op.ring_row(sequence.slot, sequence.start + token) : op.projected_row(sequence.first_row + token);
}

// Convolves one head of a chunk, by the whole block: a thread has 8 channels of 4 tokens. Tokens past the end are zero.
template <class Store>
__device__ __forceinline__ void convolve(const DeltaRule& op, const NinferSequence& sequence, int first_token,
                                         int head_column, Store store) {
  constexpr int kRun = kChunk * kHeadLanes / kThreads;
  const int channel = threadIdx.x % kHeadLanes * 8, column = head_column + channel,
            run = threadIdx.x / kHeadLanes * kRun;
  Packed<8> inputs[kEarlierTaps + kRun] = {};
#pragma unroll
  for (int i = 0; i < kEarlierTaps + kRun; i++) {
    const int token = first_token + run + i - kEarlierTaps, position = sequence.start + token;
    if (position < 0 || token >= sequence.rows) continue;
    inputs[i] = load_packed<8>(input_row(op, sequence, token) + column);
  }
  float weights[NINFER_CONV_WIDTH][8];
#pragma unroll
  for (int tap = 0; tap < NINFER_CONV_WIDTH; tap++)
    load_floats(weights[tap], op.conv_weight + tap * op.channels() + column);
#pragma unroll
  for (int i = 0; i < kRun; i++) {
    float y[8] = {};
#pragma unroll
    for (int c = 0; c < 8; c++) {
#pragma unroll
      for (int tap = 0; tap < NINFER_CONV_WIDTH; tap++) y[c] = fmaf(weights[tap][c], inputs[i + tap][c], y[c]);
      y[c] = first_token + run + i < sequence.rows ? silu(y[c]) : 0;
    }
    store(run + i, channel, y);
  }
}

using TokenProducts = float[kChunk][kChunk + 4];

// 16 rows of left * keys^T, by one warp.
__device__ void multiply_by_keys(TokenProducts& products, const TokenRows<kDeltaHead>& left, int first_row,
                                 const TokenRows<kDeltaHead>& keys) {
  float sums[kChunk / 8][4] = {};
#pragma unroll
  for (int column = 0; column < kDeltaHead; column += 16) {
    uint32_t a[4], b[4];
    load_matrices(a, left.square(first_row, column));
#pragma unroll
    for (int n = 0; n < kChunk / 8; n += 2) {
      keys.load_by_token(b, n * 8, column);
      mma(sums[n], a, b[0], b[1]);
      mma(sums[n + 1], a, b[2], b[3]);
    }
  }
#pragma unroll
  for (int i = 0; i < kChunk / 2; i++) {
    products[first_row + lane_index() / 4 + i % 4 / 2 * 8][i / 4 * 8 + lane_index() % 4 * 2 + i % 2] =
        sums[i / 4][i % 4];
  }
}

// By one warp. Lane j has token j's gates, and finds column j of the inverse by forward substitution.
__device__ void find_coefficients(Coefficients& out, Gates gates, const TokenProducts& key_key,
                                  const TokenProducts& query_key) {
  const int j = lane_index();
  const float log_decay = warp_running_sum(gates.log_decay);
  out.decay_from_start[j] = __expf(log_decay);
  out.decay_to_end[j] = __expf(__shfl_sync(kAllLanes, log_decay, kChunk - 1) - log_decay);
  float inverse[kChunk];
#pragma unroll
  for (int i = 0; i < kChunk; i++) {
    float sum = 0;
#pragma unroll
    for (int m = 0; m < i; m++) sum = fmaf(key_key[i][m], inverse[m], sum);
    inverse[i] = float(i == j) - __shfl_sync(kAllLanes, gates.strength, i) * sum;
    const float between = __shfl_sync(kAllLanes, log_decay, i) - log_decay;
    const float decay = i >= j ? __expf(between) : 0;
    out.solve.at[i][j] = narrow(inverse[i] * decay * gates.strength);
    out.mix.at[i][j] = narrow(query_key[i][j] * decay);
  }
}

// A block for each key head of each chunk, with the value heads that use it.
__global__ void __launch_bounds__(kThreads) prepare_chunks(const __grid_constant__ Launch launch) {
  __shared__ KeyChunk staged;
  __shared__ alignas(16) TokenProducts key_key, query_key;
  const DeltaRule& op = launch.op;
  begin_kernel();
  const int chunk = blockIdx.y, key_head = blockIdx.x;
  NinferSequence sequence;
  int first_token;
  for (int s = 0;; s++) {
    if (s == op.batch.sequence_count || (sequence = op.batch.sequences[s]).rows == 0) return;
    const Cuts cuts(op, sequence, s);
    const int index = chunk - cuts.first_chunk;
    if (index < 0) return;
    if (index >= cuts.count()) continue;
    first_token = cuts.first_token(index);
    sequence.rows = cuts.end_token(index);
    break;
  }

  KeyChunk& key_chunk = launch.key_chunks[chunk * op.key_heads + key_head];
  for (const bool is_query : {true, false}) {
    const int column = is_query ? op.query_column(key_head) : op.key_column(key_head);
    convolve(op, sequence, first_token, column, [&](int token, int channel, float (&y)[8]) {
      const float factor = rsqrtf(warp_sum<kHeadLanes>(dot(y, y)) + kL2NormEps) * (is_query ? kQueryScale : 1);
#pragma unroll
      for (float& value : y) value *= factor;
      store_narrowed(&(is_query ? staged.queries : staged.keys).at[token][channel], y);
      store_narrowed(&(is_query ? key_chunk.queries : key_chunk.keys).at[token][channel], y);
    });
  }
  __syncthreads();
  const bool for_queries = warp_index() >= 2;
  multiply_by_keys(for_queries ? query_key : key_key, for_queries ? staged.queries : staged.keys, warp_index() % 2 * 16,
                   staged.keys);

  const int first_head = key_head * op.heads_per_key(), end_head = first_head + op.heads_per_key();
  ValueChunk* value_chunks = launch.value_chunks + chunk * op.value_heads;
  for (int head = first_head; head < end_head; head++) {
    convolve(op, sequence, first_token, op.value_column(head), [&](int token, int channel, float (&y)[8]) {
      store_narrowed(&value_chunks[head].values[channel / kBlockValues].at[token][channel % kBlockValues], y);
    });
  }
  __syncthreads();
  const int token = first_token + lane_index();
  for (int head = first_head + warp_index(); head < end_head; head += kWarps) {
    const Gates gates = token < sequence.rows ? op.gates(sequence.first_row + token, head) : Gates{0, 0};
    find_coefficients(value_chunks[head].coefficients, gates, key_key, query_key);
  }
}

struct Stage {
  KeyChunk key;
  Coefficients coefficients;
  TokenRows<kBlockValues> values;
};
static_assert(kStages * sizeof(Stage) <= kPortableSharedBytes);

template <class T>
__device__ __forceinline__ void fetch(T& target, const T& source) {
  constexpr int kPieces = sizeof(T) / sizeof(uint4);
#pragma unroll
  for (int first = 0; first < kPieces; first += kThreads) {
    const int i = first + threadIdx.x;
    if (i < kPieces) copy_async(reinterpret_cast<uint4*>(&target) + i, reinterpret_cast<const uint4*>(&source) + i);
  }
}

// A warp's 16 values of each of a chunk's tokens, as sums.
struct ValuesByToken {
  float sums[kChunk / 8][4] = {};

  __device__ __forceinline__ void scale(const float (&by_token)[kChunk]) {
#pragma unroll
    for (int i = 0; i < kChunk / 2; i++) sums[i / 4][i % 4] *= by_token[i / 4 * 8 + lane_index() % 4 * 2 + i % 2];
  }

  // += a * rows^T, over 16 columns of the rows, for the tokens from `first_token` on.
  template <class Rows>
  __device__ __forceinline__ void add_product(const uint32_t (&a)[4], const Rows& rows, int column,
                                              int first_token = 0) {
#pragma unroll
    for (int n = first_token / 8; n < kChunk / 8; n += 2) {
      uint32_t b[4];
      rows.load_by_token(b, n * 8, column);
      mma(sums[n], a, b[0], b[1]);
      mma(sums[n + 1], a, b[2], b[3]);
    }
  }

  __device__ __forceinline__ void add_triangular_product(const ValuesByToken& source, const TokenRows<kChunk>& lower) {
#pragma unroll
    for (int token = 0; token < kChunk; token += 16) {
      uint32_t a[4];
      as_operand(a, source.sums[token / 8], source.sums[token / 8 + 1]);
      add_product(a, lower, token, token);
    }
  }
};

// Takes a warp's share of the state through one chunk, and returns its outputs.
__device__ __forceinline__ ValuesByToken walk_chunk(float (&state)[kDeltaHead / 8][4], const Stage& stage) {
  const Coefficients& coefficients = stage.coefficients;
  ValuesByToken missing, outputs, written;
#pragma unroll
  for (int key = 0; key < kDeltaHead; key += 16) {
    uint32_t a[4];
    as_operand(a, state[key / 8], state[key / 8 + 1]);
    missing.add_product(a, stage.key.keys, key);
    outputs.add_product(a, stage.key.queries, key);
  }
  missing.scale(coefficients.decay_from_start);
  outputs.scale(coefficients.decay_from_start);
#pragma unroll
  for (int token = 0; token < kChunk; token += 16) {
    uint32_t v[4];  // matrix i has tokens from 8 * (i % 2) and values from 8 * (i / 2)
    load_matrices_transposed(v, stage.values.square(token, warp_index() * 16));
#pragma unroll
    for (int i = 0; i < 4; i++) {
      float* pair = missing.sums[token / 8 + i % 2] + i / 2 * 2;
      pair[0] = first_of(v[i]) - pair[0], pair[1] = second_of(v[i]) - pair[1];
    }
  }
  written.add_triangular_product(missing, coefficients.solve);
  outputs.add_triangular_product(written, coefficients.mix);

  written.scale(coefficients.decay_to_end);
  const float decay = coefficients.decay_from_start[kChunk - 1];
#pragma unroll
  for (auto& four : state) four[0] *= decay, four[1] *= decay, four[2] *= decay, four[3] *= decay;
#pragma unroll
  for (int token = 0; token < kChunk; token += 16) {
    uint32_t a[4], b[4];
    as_operand(a, written.sums[token / 8], written.sums[token / 8 + 1]);
#pragma unroll
    for (int key = 0; key < kDeltaHead; key += 16) {
      load_matrices_transposed(b, stage.key.keys.square(token, key));
      mma(state[key / 8], a, b[0], b[1]);
      mma(state[key / 8 + 1], a, b[2], b[3]);
    }
  }
  return outputs;
}

// Copies the inputs of the tokens from `first` up to `end` to a slot's ring, by all of a sequence's blocks.
__device__ void keep_inputs(const DeltaRule& op, const NinferSequence& sequence, int first, int end, int slot) {
  for (int token = first; token < end; token++) {
    const auto* source = reinterpret_cast<const uint4*>(input_row(op, sequence, token));
    auto* target = reinterpret_cast<uint4*>(op.ring_row(slot, sequence.start + token));
    for (int i = blockIdx.x * kThreads + threadIdx.x; i < op.channels() / 8; i += gridDim.x * kThreads)
      target[i] = source[i];
  }
}

// Only an early mark still needs the ring's old rows. A thread has the same channels of every row, so it reads those
// before it overwrites them.
__device__ void keep_last_inputs(const DeltaRule& op, const NinferSequence& sequence, NinferMark mark) {
  if (mark.rows) keep_inputs(op, sequence, max(mark.rows - kEarlierTaps, -sequence.start), mark.rows, mark.slot);
  keep_inputs(op, sequence, max(sequence.rows - kEarlierTaps, 0), sequence.rows, sequence.slot);
}

// A block for each 64 values of each head of each sequence.
__global__ void __launch_bounds__(kThreads) walk_chunks(const __grid_constant__ Launch launch) {
  extern __shared__ __align__(1024) uint8_t memory[];
  Stage* stages = reinterpret_cast<Stage*>(memory);
  const DeltaRule& op = launch.op;
  wait_for_inputs();
  const NinferSequence sequence = op.batch.sequences[blockIdx.y];
  if (sequence.rows == 0) return;
  const int head = blockIdx.x / kBlocksPerHead, share = blockIdx.x % kBlocksPerHead,
            key_head = head / op.heads_per_key();
  const Cuts cuts(op, sequence, blockIdx.y);
  const int chunks = cuts.count(), g = lane_index() / 4, t = lane_index() % 4;
  const int first_value = share * kBlockValues + warp_index() * 16;

  const auto fetch_chunk = [&](int index) {
    if (index < chunks) {
      const int chunk = cuts.first_chunk + index;
      const ValueChunk& value_chunk = launch.value_chunks[chunk * op.value_heads + head];
      Stage& stage = stages[index % kStages];
      fetch(stage.key, launch.key_chunks[chunk * op.key_heads + key_head]);
      fetch(stage.coefficients, value_chunk.coefficients);
      fetch(stage.values, value_chunk.values[share]);
    }
    commit_copies();
  };
  for (int index = 0; index < kStages - 1; index++) fetch_chunk(index);
  keep_last_inputs(op, sequence, cuts.mark);

  float state[kDeltaHead / 8][4] = {};
  const auto for_each_pair = [&](auto body) {
#pragma unroll
    for (int i = 0; i < kDeltaHead / 4; i++) {
      body(reinterpret_cast<float (&)[2]>(state[i / 2][i % 2 * 2]),
           (first_value + g + i % 2 * 8) * kDeltaHead + i / 2 * 8 + 2 * t);
    }
  };
  if (sequence.start > 0) op.head_state(sequence.slot, head).load(for_each_pair);

  for (int index = 0; index < chunks; index++) {
    wait_for_copies<kStages - 2>();
    __syncthreads();
    fetch_chunk(index + kStages - 1);
    const ValuesByToken outputs = walk_chunk(state, stages[index % kStages]);
    const int first_token = cuts.first_token(index), end_token = cuts.end_token(index);
#pragma unroll
    for (int i = 0; i < kChunk / 4; i++) {
      const float* pair = outputs.sums[i / 2] + i % 2 * 2;
      const uint32_t values = transpose_matrix(make_pair(pair[0], pair[1]));
      const int token = first_token + i / 2 * 8 + g;
      if (token >= end_token) continue;
      *reinterpret_cast<uint32_t*>(op.out_head(sequence.first_row + token, head) + first_value + i % 2 * 8 + 2 * t) =
          values;
    }
    if (index + 1 == cuts.before_mark()) {
      const StoredState spare = op.head_state(cuts.mark.slot, head);
      spare.store(for_each_pair);
      if (op.state_format != NINFER_STATE_FP32) spare.load(for_each_pair);  // each thread its own elements, rounded
    }
  }
  op.head_state(sequence.slot, head).store(for_each_pair);
}

// In place. A block for each row, and half a warp for each head at a time.
__global__ void __launch_bounds__(kThreads) norm_and_gate(const __grid_constant__ DeltaRule op) {
  begin_kernel();
  const int row = blockIdx.x, channel = threadIdx.x % kHeadLanes * 8;
  float weights[8];
  load_floats(weights, op.norm_weight + channel);
  for (int head = threadIdx.x / kHeadLanes; head < round_up(op.value_heads, 2); head += kThreads / kHeadLanes) {
    const bool present = head < op.value_heads;
    const Packed<8> outputs = present ? load_packed<8>(op.out_head(row, head) + channel) : Packed<8>{};
    const Packed<8> z = present ? load_packed<8>(op.projected_row(row) + op.z_column(head) + channel) : Packed<8>{};
    float y[8];
#pragma unroll
    for (int i = 0; i < 8; i++) y[i] = outputs[i];
    const float factor = rsqrtf(warp_sum<kHeadLanes>(dot(y, y)) / kDeltaHead + op.eps);
#pragma unroll
    for (int i = 0; i < 8; i++) y[i] *= factor * weights[i] * op.output_gate(z[i]);
    if (present) store_narrowed(op.out_head(row, head) + channel, y);
  }
}

}  // namespace

Task plan_chunked_delta_rule(Gpu& gpu, const NinferDeltaRule& op) {
  const Kernel prepare(gpu, prepare_chunks, kThreads);
  const Kernel walk(gpu, walk_chunks, kThreads, kStages * sizeof(Stage));
  const Kernel finish(gpu, norm_and_gate, kThreads);
  const int chunks = chunk_room(op, op.batch.row_count, op.batch.sequence_count);
  ScratchLayout layout;
  const auto key_chunks = layout.take<KeyChunk>(int64_t(chunks) * op.key_heads);
  const auto value_chunks = layout.take<ValueChunk>(int64_t(chunks) * op.value_heads);
  return {
      layout.bytes(), [=, &gpu](void* scratch) {
        const Launch launch{{op}, key_chunks.in(scratch), value_chunks.in(scratch)};
        prepare(dim3(op.key_heads, chunks), launch);
        gpu.fence();  // started early, the walk's few blocks would crowd onto the first multiprocessors to fall free
        walk(dim3(op.value_heads * kBlocksPerHead, op.batch.sequence_count), launch);
        finish(op.batch.row_count, launch.op);
      }};
}

}  // namespace ninfer::cuda
