// Small functions that both backends must compute alike.
#pragma once

#include <math.h>
#include <stdint.h>

#include "abi.h"

#ifdef __CUDACC__
#define NINFER_SHARED __host__ __device__ __forceinline__
#else
#define NINFER_SHARED inline
#endif

namespace ninfer {

template <class T, class U>
NINFER_SHARED constexpr T ceil_div(T value, U divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T, class U>
NINFER_SHARED constexpr T round_up(T value, U multiple) {
  return ceil_div(value, multiple) * multiple;
}

template <class T>
NINFER_SHARED T* advance_bytes(T* pointer, int64_t bytes) {
  return (T*)((const char*)pointer + bytes);
}

NINFER_SHARED int squares_per_row(int width) { return ceil_div(width, NINFER_SQUARES_SPAN); }

NINFER_SHARED bool writes_residual(const NinferMatmul& op) {
  return op.epilogue == NINFER_ADD_RESIDUAL || op.epilogue == NINFER_SET_RESIDUAL;
}

template <class Op>
NINFER_SHARED int rotary_position(const Op& op, const NinferRow& row, int pair) {
  if (op.height_pairs == 0 && op.width_pairs == 0) return row.position;
  if (pair % 3 == 1 && pair / 3 < op.height_pairs) return row.position - row.lags[1];
  if (pair % 3 == 2 && pair / 3 < op.width_pairs) return row.position - row.lags[2];
  return row.position - row.lags[0];
}

// Of sparse attention, up to and including a position.
NINFER_SHARED int complete_blocks(int position) { return (position + 1) / NINFER_BLOCK_TOKENS; }

template <class Op>
NINFER_SHARED bool selects_all(const Op& op, int position) {
  return complete_blocks(position) <= op.budget;
}

// Where a head starts in a projected row.
NINFER_SHARED int query_column(const NinferAttention& op, int head) {
  return head * (op.gated == NINFER_GATES_BESIDE ? 2 : 1) * op.head_size;
}

NINFER_SHARED int key_column(const NinferAttention& op, int kv_head) {
  return query_column(op, op.query_heads) + kv_head * op.head_size;
}

NINFER_SHARED int gate_column(const NinferAttention& op, int head) {
  return (op.gated == NINFER_GATES_BESIDE ? 2 * head + 1 : op.query_heads + op.kv_heads + head) * op.head_size;
}

NINFER_SHARED int value_column(const NinferAttention& op, int kv_head) {
  return (op.query_heads * (op.gated ? 2 : 1) + op.kv_heads + kv_head) * op.head_size;
}

NINFER_SHARED int packed_row(const NinferPack& op, int slab_row) {
  const int skipped = op.interleaved ? slab_row / NINFER_INTERLEAVE_ROWS * NINFER_INTERLEAVE_ROWS : 0;
  return op.first_row + slab_row + skipped;
}

// The SplitMix64 finaliser: every input bit reaches every output bit.
NINFER_SHARED uint64_t scramble(uint64_t bits) {
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ull;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBull;
  return bits ^ (bits >> 31);
}

// Counter-based, so any thread can draw any number of any stream.
NINFER_SHARED uint64_t random_bits(uint64_t seed, uint64_t counter) {
  return scramble(scramble(seed) + (counter + 1) * 0x9E3779B97F4A7C15ull);
}

// The sum of four uniform numbers, scaled to variance 1.
NINFER_SHARED float bell_noise(uint64_t seed, uint64_t index) {
  const uint64_t bits = random_bits(seed, index);
  const int sum = int(bits & 0xFFFF) + int(bits >> 16 & 0xFFFF) + int(bits >> 32 & 0xFFFF) + int(bits >> 48);
  return float(sum - 2 * 0xFFFF) * (1.7320508f / 65536.f);
}

NINFER_SHARED float gumbel_noise(uint64_t seed, int position, int token) {
  // Winners come from uniforms close to 1, so it is their distance from 1 that gets a float's full precision.
  const uint64_t bits = random_bits(seed, uint64_t(position) << 32 | uint32_t(token));
  const float below_one = fminf((float(int64_t(bits >> 1)) + 1.f) * 0x1p-63f, 0x1.fffffep-1f);
  return -logf(-log1pf(-below_one));
}

// Finite, with NaN as the lowest, so that differences between logits are numbers.
NINFER_SHARED float comparable(float logit) { return fminf(fmaxf(logit, -1e30f), 1e30f); }

NINFER_SHARED float softplus(float x) { return x > 20.f ? x : log1pf(expf(x)); }

}  // namespace ninfer
