// Starts the residual stream from the rows of a packed matrix, so that a tied head needs no second copy.
//
// Mapping: four threads for each tile of a token's row; eight of them make one entry of the squares.
#include "gpu.cuh"
#include "matrix.cuh"
#include "ptx.cuh"

namespace ninfer::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kThreadsPerSpan = 4 * NINFER_SQUARES_SPAN / kTileColumns;

template <class Format>
__global__ void embed_rows(NinferEmbed op, MatrixLayout layout) {
  begin_kernel();
  const int width = op.table.inputs, token = op.batch.rows[blockIdx.x].token;
  const int64_t feature = op.features ? op.batch.rows[blockIdx.x].feature : 0;
  const int thread = blockIdx.y * kThreads + threadIdx.x, t = thread % 4, first_column = thread / 4 * kTileColumns;
  const NinferResidual& out = op.residual;

  float squares = 0;
  if (first_column < width) {
    uint32_t pairs[kTilePairs];
    if (feature) {
      const auto* source = reinterpret_cast<const uint32_t*>(op.features + (feature - 1) * width);
#pragma unroll
      for (int p = 0; p < kTilePairs; p++) pairs[p] = source[min(first_column + 8 * p, width - 8) / 2 + t];
    } else {
      decode_row<Format>(pairs, layout, token, first_column, t);
    }
    const float scale = feature ? 1 : layout.row_scales()[token];
#pragma unroll
    for (int p = 0; p < kTilePairs; p++) {
      const int column = first_column + 8 * p + 2 * t;
      if (column >= width) break;
      const int64_t at = int64_t(blockIdx.x) * width + column;
      const float2 x{first_of(pairs[p]) * scale, second_of(pairs[p]) * scale};
      *reinterpret_cast<float2*>(out.values + at) = x;
      store_narrowed<2>(out.normed.values + at, {x.x * out.norm_weight[column], x.y * out.norm_weight[column + 1]});
      squares += x.x * x.x + x.y * x.y;
    }
  }
  squares = warp_sum<kThreadsPerSpan>(squares);
  if (thread % kThreadsPerSpan == 0 && first_column < width) {
    out.normed.squares[blockIdx.x * squares_per_row(width) + thread / kThreadsPerSpan] = squares;
  }
}

}  // namespace

Task plan(Gpu& gpu, const NinferEmbed& op) {
  const Kernel embed(gpu, with_format(op.table.format, [](auto format) { return embed_rows<decltype(format)>; }),
                     kThreads);
  const dim3 grid(op.batch.row_count, ceil_div(4 * ceil_div(op.table.inputs, kTileColumns), kThreads));
  return {0, [=](void*) { embed(grid, op, MatrixLayout(op.table)); }};
}

}  // namespace ninfer::cuda
