// A tower's linear layer: either matmul into scratch memory, then one pass for the bias and the activation.
//
// Bound:   the tensor cores, and then memory.
// Mapping: in that pass a thread has the same 8 columns of a few rows, since the parameters of a column are several
//          times the size of its product. For a LayerNorm, a block has whole rows.
#include "matmul.cuh"
#include "ptx.cuh"

namespace ninfer::cuda {
namespace {

constexpr int kThreads = 160;
constexpr int kBlockColumns = kThreads * 8;
constexpr int kActivatedRows = 8, kNormedRows = 4;

// Calls body(r, y) for kRows rows from `first`. Those past the end repeat the last.
template <int kRows, class Body>
__device__ __forceinline__ void for_each_biased(const NinferAffine& op, const Products& products, int first, int column,
                                                Body body) {
  Packed<8> raw[kRows];
#pragma unroll
  for (int r = 0; r < kRows; r++) {
    raw[r] = load_packed<8>(products.values + int64_t(min(first + r, op.rows - 1)) * products.stride + column);
  }
  float scales[8], biases[8];
  products.load_scales(scales, column);
  load_floats(biases, op.bias + column);
#pragma unroll
  for (int r = 0; r < kRows; r++) {
    float y[8];
#pragma unroll
    for (int i = 0; i < 8; i++) y[i] = fmaf(raw[r][i], scales[i], biases[i]);
    body(r, y);
  }
}

template <int kActivation>
__device__ __forceinline__ float activated(float y) {
  if (kActivation == NINFER_GELU) return 0.5f * y * erfcf(-y * float(M_SQRT1_2));
  if (kActivation == NINFER_GELU_TANH) return y * sigmoid(float(M_2_SQRTPI * M_SQRT2) * (y + 0.044715f * y * y * y));
  return y;
}

template <int kActivation>
__global__ void __launch_bounds__(kThreads) activate(const __grid_constant__ NinferAffine op, Products products) {
  begin_kernel();
  const int index = blockIdx.x * kThreads + threadIdx.x, chunks = op.weight.outputs / 8;
  const int first = index / chunks * kActivatedRows, column = index % chunks * 8;
  for_each_biased<kActivatedRows>(op, products, first, column, [&](int r, float (&y)[8]) {
#pragma unroll
    for (float& value : y) value = activated<kActivation>(value);
    if (first + r < op.rows) store_narrowed(op.out + int64_t(first + r) * op.weight.outputs + column, y);
  });
}

// Replaces each thread's values by their means over a row.
__device__ __forceinline__ void find_means(float (&sums)[kNormedRows], int width) {
  __shared__ float4 by_warp[kThreads / kWarp];
#pragma unroll
  for (float& sum : sums) sum = warp_sum(sum);
  if (lane_index() == 0) store_floats(&by_warp[warp_index()].x, sums);
  __syncthreads();
  float4 total{};
#pragma unroll
  for (const float4& part : by_warp) total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
  sums[0] = total.x / width, sums[1] = total.y / width, sums[2] = total.z / width, sums[3] = total.w / width;
  __syncthreads();
}

// A thread's last columns stay in registers. Any earlier ones, of a very wide tower, are read back.
__global__ void __launch_bounds__(kThreads)
    add_and_normalise(const __grid_constant__ NinferAffine op, Products products) {
  begin_kernel();
  const int width = op.weight.outputs, first = blockIdx.x * kNormedRows;
  float x[kNormedRows][8], means[kNormedRows] = {}, variances[kNormedRows] = {};
  const auto at = [&](int r, int column) { return int64_t(min(first + r, op.rows - 1)) * width + column; };
  const auto for_each_chunk = [&](bool loads, auto body) {
    for (int column = threadIdx.x * 8; column < width; column += kBlockColumns) {
#pragma unroll
      for (int r = 0; r < kNormedRows; r++) {
        if (loads) load_floats(x[r], op.residual + at(r, column));
      }
      body(column);
    }
  };

  for_each_chunk(true, [&](int column) {
    for_each_biased<kNormedRows>(op, products, first, column, [&](int r, const float (&y)[8]) {
#pragma unroll
      for (int i = 0; i < 8; i++) means[r] += x[r][i] += y[i];
      if (first + r < op.rows) store_floats(op.residual + at(r, column), x[r]);
    });
  });
  find_means(means, width);
  for_each_chunk(width > kBlockColumns, [&](int) {
#pragma unroll
    for (int i = 0; i < 8 * kNormedRows; i++) {
      const float centred = x[i / 8][i % 8] - means[i / 8];
      variances[i / 8] = fmaf(centred, centred, variances[i / 8]);
    }
  });
  find_means(variances, width);
  for_each_chunk(width > kBlockColumns, [&](int column) {
    float weights[8], biases[8];
    load_floats(weights, op.norm_weight + column);
    load_floats(biases, op.norm_bias + column);
#pragma unroll
    for (int r = 0; r < kNormedRows; r++) {
      const float factor = rsqrtf(variances[r] + op.eps);
      float y[8];
#pragma unroll
      for (int i = 0; i < 8; i++) y[i] = fmaf((x[r][i] - means[r]) * factor, weights[i], biases[i]);
      if (first + r < op.rows) store_narrowed(op.out + at(r, column), y);
    }
  });
}

}  // namespace

Task plan(Gpu& gpu, const NinferAffine& op) {
  ScratchLayout layout;
  const Multiplier multiply = plan_products(gpu, op.rows, op.weight, layout);
  void (*const kernels[])(NinferAffine, Products) = {activate<NINFER_IDENTITY>, activate<NINFER_GELU>,
                                                     activate<NINFER_GELU_TANH>, add_and_normalise};
  const Kernel finish(gpu, kernels[op.activation], kThreads);
  const int blocks = op.activation == NINFER_ADD_LAYER_NORM
                         ? ceil_div(op.rows, kNormedRows)
                         : ceil_div(ceil_div(op.rows, kActivatedRows) * int64_t(op.weight.outputs), kBlockColumns);
  return {layout.bytes(), [=](void* scratch) { finish(blocks, op, multiply(op.x, scratch)); }};
}

}  // namespace ninfer::cuda
