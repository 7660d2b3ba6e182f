// The gated delta rule, token by token: for decoding.
//
// Bound:    memory. A head's state is read once, stays in registers for all the sequence's rows, and is written once.
// Mapping:  a block for each value head of each sequence. Eight lanes share two rows of the state. The first 384
//           threads also convolve one channel each, and the last 128 norm and gate one output each.
// Ordering: the state and the convolution's past are fetched before wait_for_inputs().
#include "delta_rule.cuh"
#include "ptx.cuh"

namespace ninfer::cuda {
namespace {

constexpr int kThreads = 4 * kDeltaHead;
constexpr int kRowLanes = 8;
constexpr int kThreadRows = kDeltaHead * kRowLanes / kThreads;
constexpr int kPieces = kDeltaHead / kRowLanes / 4;

enum Role { kQuery, kKey, kValue, kOutput };

// A thread's share of a head's state: kPieces runs of four keys, in each of kThreadRows rows.
struct StateShare {
  float values[kThreadRows][kPieces][4] = {};

  __device__ static int row(int i) { return i * (kThreads / kRowLanes) + threadIdx.x / kRowLanes; }
  __device__ static int key(int piece) { return (piece * kRowLanes + threadIdx.x % kRowLanes) * 4; }

  template <class Body>
  __device__ __forceinline__ void for_each_piece(Body body) {
#pragma unroll
    for (int i = 0; i < kThreadRows * kPieces; i++) {
      body(values[i / kPieces][i % kPieces], row(i / kPieces) * kDeltaHead + key(i % kPieces));
    }
  }

  // Takes in one token, from q, k and v as they leave the convolution, and writes the head's output.
  __device__ __forceinline__ void step(const float (&inputs)[3][kDeltaHead], float decay, float strength,
                                       float* outputs) {
    // The norms of q and k are scalars, so every sum can be taken in one pass over the old state.
    float qq = 0, kk = 0, qk = 0, read_by_q[kThreadRows] = {}, read_by_k[kThreadRows] = {};
    float q[4], k[4];
#pragma unroll
    for (int piece = 0; piece < kPieces; piece++) {
      load_floats(q, inputs[kQuery] + key(piece));
      load_floats(k, inputs[kKey] + key(piece));
      qq += dot(q, q), kk += dot(k, k), qk += dot(q, k);
#pragma unroll
      for (int i = 0; i < kThreadRows; i++)
        read_by_q[i] += dot(values[i][piece], q), read_by_k[i] += dot(values[i][piece], k);
    }
    const float q_factor = rsqrtf(warp_sum<kRowLanes>(qq) + kL2NormEps) * kQueryScale;
    const float k_factor = rsqrtf(warp_sum<kRowLanes>(kk) + kL2NormEps);
    qk = warp_sum<kRowLanes>(qk);

    float written[kThreadRows];
#pragma unroll
    for (int i = 0; i < kThreadRows; i++) {
      const float recalled = decay * k_factor * warp_sum<kRowLanes>(read_by_k[i]);
      written[i] = strength * (inputs[kValue][row(i)] - recalled) * k_factor;
      const float output = q_factor * (decay * warp_sum<kRowLanes>(read_by_q[i]) + qk * written[i]);
      if (threadIdx.x % kRowLanes == 0) outputs[row(i)] = output;
    }
#pragma unroll
    for (int piece = 0; piece < kPieces; piece++) {
      load_floats(k, inputs[kKey] + key(piece));
#pragma unroll
      for (int i = 0; i < kThreadRows * 4; i++) {
        float& value = values[i / 4][piece][i % 4];
        value = fmaf(k[i % 4], written[i / 4], decay * value);
      }
    }
  }
};

__global__ void __launch_bounds__(kThreads, 2) delta_rule_by_token(const __grid_constant__ DeltaRule op) {
  __shared__ alignas(16) float inputs[3][kDeltaHead], outputs[kDeltaHead];
  __shared__ float decay, strength;
  let_next_kernel_start();
  const NinferSequence sequence = op.batch.sequences[blockIdx.y];
  if (sequence.rows == 0) return wait_for_inputs();
  const int head = blockIdx.x, key_head = head / op.heads_per_key();

  StateShare state;
  float* const stored = op.head_state(sequence.slot, head);
  if (sequence.start > 0) state.for_each_piece([&](float (&piece)[4], int at) { load_floats(piece, stored + at); });

  const int role = threadIdx.x / kDeltaHead, index = threadIdx.x % kDeltaHead;
  const int column = index + (role == kQuery   ? op.query_column(key_head)
                              : role == kKey   ? op.key_column(key_head)
                              : role == kValue ? op.value_column(head)
                                               : op.z_column(head));
  const bool keeps_ring = role == kValue || head % op.heads_per_key() == 0;
  float weights[NINFER_CONV_WIDTH] = {}, window[NINFER_CONV_WIDTH] = {};
  if (role == kOutput) {
    weights[0] = op.norm_weight[index];
  } else {
#pragma unroll
    for (int tap = 0; tap < NINFER_CONV_WIDTH; tap++) {
      weights[tap] = op.conv_weight[tap * op.channels() + column];
      const int position = sequence.start - kEarlierTaps + tap;
      if (tap < kEarlierTaps && position >= 0) window[tap] = widen(op.ring_row(sequence.slot, position)[column]);
    }
  }

  wait_for_inputs();
  for (int token = 0; token < sequence.rows; token++) {
    const int row = sequence.first_row + token;
    const NinferBf16 projected = op.projected_row(row)[column];
    if (role != kOutput) {
      window[kEarlierTaps] = widen(projected);
      inputs[role][index] = silu(dot(weights, window));
      if (keeps_ring) op.ring_row(sequence.slot, sequence.start + token)[column] = projected;
#pragma unroll
      for (int tap = 0; tap < kEarlierTaps; tap++) window[tap] = window[tap + 1];
    } else if (index == 0) {
      const Gates gates = op.gates(row, head);
      decay = expf(gates.log_decay), strength = gates.strength;
    }
    __syncthreads();
    state.step(inputs, decay, strength, outputs);
    __syncthreads();
    if (role == kOutput) {
      float four[4];
      load_floats(four, outputs + 4 * lane_index());
      const float factor = rsqrtf(warp_sum(dot(four, four)) / kDeltaHead + op.eps);
      op.out_head(row, head)[index] = narrow(outputs[index] * factor * weights[0] * silu(widen(projected)));
    }
  }
  state.for_each_piece([&](float (&piece)[4], int at) { store_floats(stored + at, piece); });
}

}  // namespace

Task plan(Gpu& gpu, const NinferDeltaRule& op) {
  if (op.batch.width == 0) return plan_chunked_delta_rule(gpu, op);
  const Kernel kernel(gpu, delta_rule_by_token, kThreads);
  return {0, [=](void*) { kernel(dim3(op.value_heads, op.batch.sequence_count), DeltaRule{op}); }};
}

}  // namespace ninfer::cuda
