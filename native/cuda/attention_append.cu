// The first part of attention: head norms, rotary positions, and the new keys and values into their pages.
//
// Bound:   memory in a prefill, latency otherwise.
// Mapping: a warp for each head of each row.
#include "../common/lanes.h"
#include "attention.cuh"
#include "kv_formats.cuh"
#include "ptx.cuh"
#include "rotary.cuh"

namespace ninfer::cuda {
namespace {

constexpr int kWarps = 8;

template <int kHeadSize>
__global__ void __launch_bounds__(kWarps* kWarp) append_heads(Attention op, NinferBf16* queries) {
  constexpr int kEach = kHeadSize / kWarp;
  __shared__ float staged[kWarps][kHeadSize];
  __shared__ float2 turns[kHeadSize / 2];
  let_next_kernel_start();

  const int64_t index = blockIdx.x;
  const NinferRow row = op.batch.rows[index];
  if (threadIdx.x < op.rotary_pairs) turns[threadIdx.x] = turn_of(op, row, threadIdx.x);
  __syncthreads();
  const int head = blockIdx.y * kWarps + warp_index(), first = lane_index() * kEach;
  const int kv_index = head - op.query_heads;  // the keys, then the values
  const bool replaced = op.ring_pages && is_displaced(op.batch, index, op.ring_pages * NINFER_PAGE_TOKENS);
  if (row.slot < 0 || replaced || kv_index >= 2 * op.kv_heads) return wait_for_inputs();

  const bool is_value = kv_index >= op.kv_heads;
  const int column = kv_index < 0 ? query_column(op, head)
                     : is_value   ? value_column(op, kv_index - op.kv_heads)
                                  : key_column(op, kv_index);
  uint8_t* const keys = page_keys(op, row.slot, row.position / NINFER_PAGE_TOKENS, max(kv_index, 0) % op.kv_heads);
  const float* norm = kv_index < 0 ? op.query_norm : op.key_norm;
  float weights[kEach];
#pragma unroll
  for (int i = 0; i < kEach; i++) weights[i] = norm ? norm[first + i] : 1;

  wait_for_inputs();
  const Packed<kEach> packed = load_packed<kEach>(op.projected + index * op.projected_stride + column + first);
  float x[kEach];
#pragma unroll
  for (int i = 0; i < kEach; i++) x[i] = packed[i];
  if (!is_value) {
    const float factor = norm ? rsqrtf(warp_sum(dot(x, x)) / kHeadSize + op.eps) : 1;
#pragma unroll
    for (int i = 0; i < kEach; i++) x[i] *= factor * weights[i];
    rotate(x, turns, op.rotary_pairs, staged[warp_index()]);
  }
  if (is_value ? spreads_values(op) : spreads_keys(op)) spread(x);

  if (kv_index < 0) {
    const int group = op.query_heads / op.kv_heads;
    return store_narrowed(queries + query_offset(op, head / group, index, head % group) + first, x);
  }
  uint8_t* const block = keys + (is_value ? op.key_bytes : 0);
  const int format = is_value ? op.value_format : op.key_format, token = row.position % NINFER_PAGE_TOKENS;
  if (format == NINFER_KV_BF16)
    return store_narrowed(reinterpret_cast<NinferBf16*>(block) + token * kHeadSize + first, x);
  with_kv_format(format, [&]<class Format>(Format) { store_quantized<Format>(block, token, x); });
}

}  // namespace

std::function<void(NinferBf16*)> plan_append(Gpu& gpu, const NinferAttention& op) {
  const auto kernel = with_head_size(op.head_size, [](auto size) { return append_heads<size()>; });
  const Kernel append(gpu, kernel, kWarps * kWarp);
  const dim3 grid(op.batch.row_count, ceil_div(op.query_heads + 2 * op.kv_heads, kWarps));
  return [=](NinferBf16* queries) { append(grid, Attention{op}, queries); };
}

}  // namespace ninfer::cuda
