// The ops that make weights: packing, quantizing and random filling. They run at load, and are bound by memory.
#include <cuda_fp4.h>

#include "formats.cuh"
#include "gpu.cuh"
#include "ptx.cuh"

namespace ninfer::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kGroupColumns = 16;
constexpr float kLargestFp8 = 448, kLargestFp4 = 6;

// Four threads for each 64 columns of a row. Rows share no words, so slabs can be packed in any order.
template <class Format>
__global__ void pack_rows(NinferPack op, MatrixLayout layout) {
  begin_kernel();
  const NinferSlab& slab = op.source;
  const int thread = blockIdx.y * kThreads + threadIdx.x, t = thread % 4, column = thread / 4 * kTileColumns;
  if (column >= slab.inputs) return;

  constexpr int kCodeBits = 2 * Format::kWords;
  const int64_t element = int64_t(blockIdx.x) * slab.inputs + column;
  const SourceRow source{static_cast<const uint8_t*>(slab.codes) + element * kCodeBits / 8,
                         slab.group_scales + element / kGroupColumns, slab.inputs - column};
  uint32_t words[Format::kWords], scales;
  Format::encode(words, scales, source, t);

  const int row = packed_row(op, blockIdx.x);
  uint8_t* tile = layout.tile(row, column);
#pragma unroll
  for (int w = 0; w < Format::kWords; w += 2) {
    *reinterpret_cast<uint2*>(tile + Tile<Format>::words_offset(row % kTileRows, t, w / 2)) = {words[w], words[w + 1]};
  }
  if constexpr (Format::kGroupScales) {
    if (t == 0) *reinterpret_cast<uint32_t*>(tile + Tile<Format>::scales_offset(row % kTileRows)) = scales;
  }
  if (thread == 0) layout.row_scales()[row] = slab.row_scales[blockIdx.x] * Format::kRowScaleFactor;
}

__device__ float load_group(float (&values)[kGroupColumns], const NinferBf16* source) {
  const Packed<8> halves[2] = {load_packed<8>(source), load_packed<8>(source + 8)};
  float largest = 0;
#pragma unroll
  for (int i = 0; i < kGroupColumns; i++) {
    values[i] = halves[i / 8][i % 8];
    largest = fmaxf(largest, fabsf(values[i]));
  }
  return largest;
}

// A warp for each row, a lane for each 16 columns.
__global__ void quantize_rows(NinferQuantize op) {
  begin_kernel();
  const NinferSlab& slab = op.target;
  const int64_t row = blockIdx.x * (kThreads / kWarp) + warp_index();
  if (row >= slab.rows) return;
  const int groups = slab.inputs / kGroupColumns;
  const int64_t first = row * groups + lane_index(), end = (row + 1) * groups;

  float values[kGroupColumns], largest = 0;
  for (int64_t group = first; group < end; group += kWarp) {
    largest = fmaxf(largest, load_group(values, op.source + group * kGroupColumns));
  }
  largest = warp_max(largest);
  const float range = slab.format == NINFER_FP8 ? kLargestFp8 : kLargestFp8 * kLargestFp4;
  const float row_scale = largest > 0 ? largest / range : 1;
  if (lane_index() == 0) slab.row_scales[row] = row_scale;

  for (int64_t group = first; group < end; group += kWarp) {
    const float group_largest = load_group(values, op.source + group * kGroupColumns);
    if (slab.format == NINFER_FP8) {
      alignas(16) uint8_t codes[kGroupColumns];
#pragma unroll
      for (int i = 0; i < kGroupColumns; i++) {
        codes[i] = __nv_cvt_float_to_fp8(values[i] / row_scale, __NV_SATFINITE, __NV_E4M3);
      }
      static_cast<uint4*>(slab.codes)[group] = reinterpret_cast<const uint4&>(codes);
    } else {
      const __nv_fp8_e4m3 group_scale(group_largest / (kLargestFp4 * row_scale));
      const float step = float(group_scale) * row_scale;
      uint64_t codes = 0;
#pragma unroll
      for (int i = 0; i < kGroupColumns; i++) {
        const float scaled = step > 0 ? values[i] / step : 0;
        codes |= uint64_t(__nv_cvt_float_to_fp4(scaled, __NV_E2M1, cudaRoundNearest) & 0xF) << 4 * i;
      }
      slab.group_scales[group] = group_scale.__x;
      static_cast<uint64_t*>(slab.codes)[group] = codes;
    }
  }
}

__global__ void fill_with_noise(NinferRandomFill op) {
  begin_kernel();
  for (int64_t i = blockIdx.x * kThreads + threadIdx.x; i < op.count; i += gridDim.x * kThreads) {
    op.target[i] = narrow(bell_noise(op.seed, op.first + i) * op.deviation);
  }
}

}  // namespace

Task plan(Gpu& gpu, const NinferPack& op) {
  const Kernel pack(gpu, with_format(op.target.format, [](auto format) { return pack_rows<decltype(format)>; }),
                    kThreads);
  return {0, [=, &gpu](void*) {
            const int threads_per_row = 4 * ceil_div(op.source.inputs, kTileColumns);
            pack(dim3(op.source.rows, ceil_div(threads_per_row, kThreads)), op, MatrixLayout(op.target));
            gpu.fence();
          }};
}

Task plan(Gpu& gpu, const NinferQuantize& op) {
  const Kernel quantize(gpu, quantize_rows, kThreads);
  return {0, [=](void*) { quantize(ceil_div(op.target.rows, kThreads / kWarp), op); }};
}

Task plan(Gpu& gpu, const NinferRandomFill& op) {
  const Kernel fill(gpu, fill_with_noise, kThreads);
  return {0, [=, blocks = fill.resident_blocks()](void*) { fill(blocks, op); }};
}

}  // namespace ninfer::cuda
