// The n-gram embedding: hashing, decoding the table's records, and adding to the streams.
//
// Bound: latency, mostly that of the bus on the way to the table.
#include <cuda_fp8.h>

#include "../common/ngrams.h"
#include "gpu.cuh"
#include "ptx.cuh"
#include "streams.cuh"

namespace ninfer::cuda {
namespace {

constexpr int kThreads = 256;

__global__ void hash_ngrams(const __grid_constant__ NinferHashNgrams op) {
  begin_kernel();
  const int index = blockIdx.x * kThreads + threadIdx.x;
  if (index >= op.batch.row_count * op.heads) return;
  op.entries[index] = ngram_entry(op, op.batch.rows[index / op.heads], index % op.heads);
}

__device__ float from_e4m3(uint8_t code) { return __half2float(__nv_cvt_fp8_to_halfraw(code, __NV_E4M3)); }

__device__ float2 decode_pair(const NinferLookUp& op, const uint8_t* record, int pair) {
  const auto* halves = reinterpret_cast<const uint16_t*>(record);
  if (op.format == NINFER_RECORD_BF16) return {widen(halves[2 * pair]), widen(halves[2 * pair + 1])};
  if (op.format == NINFER_RECORD_FP8) return {from_e4m3(halves[pair]), from_e4m3(halves[pair] >> 8)};
  const float scale = from_e4m3(record[op.width / 2 + pair / 8]);
  return {op.code_values[record[pair] & 0xF] * scale, op.code_values[record[pair] >> 4] * scale};
}

// A warp for each record.
__global__ void look_up(const __grid_constant__ NinferLookUp op) {
  begin_kernel();
  const int64_t index = blockIdx.x * (kThreads / kWarp) + warp_index();
  if (index >= op.count) return;
  const int64_t entry = op.entries[index];
  const uint8_t* record = op.records + (op.fetched ? index : entry) * op.record_bytes;
  const float factor = entry < 0 ? 0 : op.shard_factors[entry / op.shard_entries];
  constexpr int kAtOnce = 4;
  for (int first = lane_index(); first < op.width / 2; first += kAtOnce * kWarp) {
    float2 two[kAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce; i++) {
      if (entry >= 0) two[i] = decode_pair(op, record, min(first + i * kWarp, op.width / 2 - 1));
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; i++) {
      const int column = 2 * (first + i * kWarp);
      if (column < op.width)
        store_narrowed<2>(op.out + index * op.width + column, {two[i].x * factor, two[i].y * factor});
    }
  }
}

// Adds u to the streams, and leaves c in `inputs`.
__global__ void __launch_bounds__(kStreamThreads)
    gate_ngrams(const __grid_constant__ NinferAddNgrams op, NinferBf16* inputs) {
  let_next_kernel_start();
  const StreamShare share(op.streams);
  float key_norm[8], query_norm[8], conv_norm[8], key[8], query[8], x[8], u[8];
  share.load(key_norm, op.key_norm + share.wide_column());
  share.load(query_norm, op.query_norm + share.wide_column());
  share.load(conv_norm, op.conv_norm + share.wide_column());
  wait_for_inputs();
  const NinferBf16* projected = op.projected + share.row() * op.projected_stride;
  share.load(key, projected + share.wide_column());
  share.load(u, projected + NINFER_STREAMS * op.streams.width + share.column());
  share.load(x, op.streams.values + share.element());
#pragma unroll
  for (int i = 0; i < 8; i++) query[i] = x[i];
  share.normalise(key, key_norm, op.eps);
  share.normalise(query, query_norm, op.eps);
  const float match = block_sum<kStreamThreads>(dot(key, query)) * rsqrtf(op.streams.width);
  const float gate = sigmoid(((match > 0) - (match < 0)) * sqrtf(fmaxf(fabsf(match), 1e-6f)));
#pragma unroll
  for (int i = 0; i < 8; i++) x[i] += u[i] *= gate;
  share.normalise(u, conv_norm, op.eps);
  if (!share.present()) return;
  store_floats(op.streams.values + share.element(), x);
  store_narrowed(inputs + share.element(), u);
}

__device__ NinferBf16* ring_row(const NinferAddNgrams& op, int slot, int position) {
  return advance_bytes(op.ring, slot * op.slot_bytes) + position % op.ring_rows * NINFER_STREAMS * op.streams.width;
}

__global__ void __launch_bounds__(kStreamThreads)
    convolve_ngrams(const __grid_constant__ NinferAddNgrams op, const NinferBf16* inputs) {
  begin_kernel();
  const StreamShare share(op.streams);
  const NinferRow row = op.batch.rows[share.row()];
  if (row.slot < 0 || !share.present()) return;
  const int channels = NINFER_STREAMS * op.streams.width;
  float x[8], y[8] = {};
#pragma unroll
  for (int tap = 0; tap < NINFER_CONV_WIDTH; tap++) {
    const int back = NINFER_NGRAM_REACH - tap * NINFER_NGRAM_DILATION;
    if (back > row.position) continue;
    const bool in_batch = is_in_batch(op.batch, share.row(), back);
    const NinferBf16* source =
        in_batch ? inputs + (share.row() - back) * channels : ring_row(op, row.slot, row.position - back);
    const Packed<8> c = load_packed<8>(source + share.wide_column());
    load_floats(x, op.conv_weight + tap * channels + share.wide_column());
#pragma unroll
    for (int i = 0; i < 8; i++) y[i] = fmaf(x[i], c[i], y[i]);
  }
  load_floats(x, op.streams.values + share.element());
#pragma unroll
  for (int i = 0; i < 8; i++) x[i] += silu(y[i]);
  store_floats(op.streams.values + share.element(), x);
}

// A kernel of its own, since a long step overwrites the rows that its first ones read.
__global__ void __launch_bounds__(kStreamThreads)
    keep_ngrams(const __grid_constant__ NinferAddNgrams op, const NinferBf16* inputs) {
  begin_kernel();
  const StreamShare share(op.streams);
  const NinferRow row = op.batch.rows[share.row()];
  if (row.slot < 0 || !share.present() || is_displaced(op.batch, share.row(), op.ring_rows)) return;
  *reinterpret_cast<uint4*>(ring_row(op, row.slot, row.position) + share.wide_column()) =
      *reinterpret_cast<const uint4*>(inputs + share.element());
}

}  // namespace

Task plan(Gpu& gpu, const NinferHashNgrams& op) {
  const Kernel kernel(gpu, hash_ngrams, kThreads);
  return {0, [=](void*) { kernel(ceil_div(op.batch.row_count * op.heads, kThreads), op); }};
}

Task plan(Gpu& gpu, const NinferLookUp& op) {
  const Kernel kernel(gpu, look_up, kThreads);
  return {0, [=](void*) { kernel(ceil_div(op.count, kThreads / kWarp), op); }};
}

Task plan(Gpu& gpu, const NinferAddNgrams& op) {
  const int blocks = op.streams.rows * NINFER_STREAMS;
  const Kernel gate(gpu, gate_ngrams, kStreamThreads);
  const Kernel convolve(gpu, convolve_ngrams, kStreamThreads), keep(gpu, keep_ngrams, kStreamThreads);
  return {int64_t(blocks) * op.streams.width * int(sizeof(NinferBf16)), [=](void* scratch) {
            NinferBf16* inputs = static_cast<NinferBf16*>(scratch);
            gate(blocks, op, inputs);
            convolve(blocks, op, inputs);
            keep(blocks, op, inputs);
          }};
}

}  // namespace ninfer::cuda
