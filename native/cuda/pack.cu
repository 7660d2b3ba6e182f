// The ops that make weights: packing and random filling. They run at load, and are bound by memory.
#include "gpu.cuh"
#include "matrix.cuh"
#include "ptx.cuh"

namespace ninfer::cuda {
namespace {

constexpr int kThreads = 256;

// Four threads for each 64 columns of a row.
template <class Format>
__global__ void pack_rows(const __grid_constant__ NinferPack op, MatrixLayout layout) {
  begin_kernel();
  const int thread = blockIdx.y * kThreads + threadIdx.x, column = thread / 4 * kTileColumns;
  if (column >= op.source.inputs) return;
  const int row = packed_row(op, blockIdx.x);
  encode_row<Format>(layout, row, {op.source, blockIdx.x, column}, thread % 4);
  if (thread == 0) layout.row_scales()[row] = op.source.row_scales[blockIdx.x] * Format::kRowScaleFactor;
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

Task plan(Gpu& gpu, const NinferRandomFill& op) {
  const Kernel fill(gpu, fill_with_noise, kThreads);
  return {0, [=, blocks = fill.resident_blocks()](void*) { fill(blocks, op); }};
}

}  // namespace ninfer::cuda
