// The ways to run a NinferMatmul, and what they share.
#pragma once

#include <cuda.h>

#include "gpu.cuh"
#include "matrix.cuh"
#include "rows.cuh"

namespace ninfer::cuda {

// Reads the packed weights once for every streamed_rows(), which are 64 or 32.
int streamed_rows(const Gpu& gpu, const NinferMatmul& op);
Task plan_streaming_matmul(Gpu& gpu, const NinferMatmul& op);
// The size of Gpu::matmul_exchange, which must start out with every bit set.
int64_t matmul_exchange_bytes(const Gpu& gpu);

// Decodes the weights for every band of up to 128 rows. Only where Features::warpgroup_mma.
Task plan_banded_matmul(Gpu& gpu, const NinferMatmul& op);
// Enough for any number of rows up to these.
int64_t banded_scratch_bytes(const Gpu& gpu, const NinferMatmul& op);

// Expands the weights to BF16 and calls cuBLASLt.
Task plan_library_matmul(Gpu& gpu, const NinferMatmul& op);
// Rounds both sides to op.narrowing and calls cuBLASLt.
Task plan_narrow_matmul(Gpu& gpu, const NinferMatmul& op);

// For a NinferNarrow whose targets are in scratch memory, and so have no addresses yet.
using Narrower = std::function<void(const NinferNarrowed& x, const NinferNarrowed& weights, void* scratch)>;
Narrower plan_narrower(Gpu& gpu, const NinferNarrow& op, ScratchLayout& layout);
Task plan(Gpu& gpu, const NinferNarrow& op);

// x * W^T in scratch memory, before the norm and the epilogue.
struct Products {
  const NinferBf16* values;  // [rows, stride]
  const float* scales;       // [stride]: the row scales of W, unless the values have them already
  int stride;
  int outputs;

  __device__ __forceinline__ void load_scales(float (&y)[8], int column) const {
#pragma unroll
    for (float& value : y) value = 1;
    if (scales) load_floats(y, scales + column);
  }

  __device__ __forceinline__ void load(float (&y)[8], int64_t row, int column) const {
    const Packed<8> raw = load_packed<8>(values + row * stride + column);
    load_scales(y, column);
#pragma unroll
    for (int i = 0; i < 8; i++) y[i] *= raw[i];
  }
};

// For an op with an epilogue of its own.
using Multiplier = std::function<Products(const NinferBf16* x, void* scratch)>;
Multiplier plan_products(Gpu& gpu, int rows, const NinferMatrix& weight, ScratchLayout& layout);
Multiplier plan_library_products(Gpu& gpu, const NinferMatmul& op, ScratchLayout& layout);

inline int total_outputs(const NinferMatmul& op) {
  int outputs = 0;
  for (int i = 0; i < op.weight_count; i++) outputs += op.weights[i].outputs;
  return outputs;
}

NINFER_SHARED NinferMatmul some_rows(NinferMatmul op, int64_t first, int most) {
  const int inputs = op.weights[0].inputs, outputs = op.weights[0].outputs;
  op.rows = min(int(op.rows - first), most);
  op.x += first * inputs;
  if (op.squares) op.squares += first * squares_per_row(inputs);
  if (writes_residual(op)) {
    op.residual.values += first * outputs;
    op.residual.normed.values += first * outputs;
    op.residual.normed.squares += first * squares_per_row(outputs);
  } else {
    const int64_t element_bytes = op.epilogue == NINFER_STORE_FP32 ? sizeof(float) : sizeof(NinferBf16);
    op.out = advance_bytes(op.out, first * op.out_stride * element_bytes);
  }
  return op;
}

// For bulk copies of x in swizzled tiles of [box_rows, 64 columns].
CUtensorMap map_x(const NinferMatmul& op, int box_rows);

template <int kLanes>
__device__ __forceinline__ float norm_factor(const NinferMatmul& op, int row) {
  return norm_factor<kLanes>(op.squares, row, op.weights[0].inputs, op.eps);
}

}  // namespace ninfer::cuda
