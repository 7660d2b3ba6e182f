// y = epilogue(x * W^T) for many rows: expands W to BF16, has cuBLASLt multiply, then scales and applies the epilogue.
//
// Bound:   the tensor cores. The passes before and after are bound by memory.
// Promise: the expansion is exact, because the row scales wait for the epilogue.
#include <vector>

#include "cublaslt.cuh"
#include "matmul.cuh"
#include "ptx.cuh"

namespace ninfer::cuda {
namespace {

constexpr int kThreads = kPanelTiles * kWarp;

// A block for each 128 columns of a panel, and a warp for each 16 rows of that.
template <class Format>
__global__ void __launch_bounds__(kThreads)
    expand_weights(NinferMatrix matrix, MatrixLayout layout, NinferBf16* expanded, float* scales) {
  // Operands hold 4 bytes of a row each; this turns them into whole lines. The padding spreads rows over the banks.
  constexpr int kRowPairs = kStepColumns / 2;
  __shared__ alignas(16) uint32_t staged[kPanelTiles][kTileRows][kRowPairs + 4];
  const int lane = lane_index(), first_row = blockIdx.y * kPanelRows + warp_index() * kTileRows;
  const int first_column = blockIdx.x * kStepColumns;
  auto& rows = staged[warp_index()];
  let_next_kernel_start();
#pragma unroll
  for (int column = 0; column < kStepColumns; column += kTileColumns) {
    uint32_t operands[4][4];
    TileShare<Format> share;
    share.load(layout, layout.step(first_row, first_column), column / kTileColumns, warp_index());
    share.decode(operands);
#pragma unroll
    for (int i = 0; i < 16; i++) rows[lane / 4 + i % 2 * 8][column / 2 + i / 2 * 4 + lane % 4] = operands[i / 4][i % 4];
  }
  __syncwarp();
  wait_for_inputs();
#pragma unroll
  for (int i = 0; i < kTileRows; i += 2) {
    const int row = i + lane / 16, column = first_column + lane % 16 * 8;
    if (first_row + row >= matrix.outputs || column >= matrix.inputs) continue;
    *reinterpret_cast<uint4*>(expanded + int64_t(first_row + row) * matrix.inputs + column) =
        reinterpret_cast<const uint4*>(rows[row])[lane % 16];
    if (column == 0) scales[first_row + row] = layout.row_scales()[first_row + row];
  }
}

// A block for each row, and a thread for each 8 columns of the result at a time.
template <int kEpilogue>
__global__ void __launch_bounds__(kThreads) apply_epilogue(NinferMatmul op, Products products) {
  begin_kernel();
  const int64_t row = blockIdx.x;
  const float factor = norm_factor<kWarp>(op, row);
  const auto load_scaled = [&](float (&y)[8], int output) {
    const Packed<8> raw = load_packed<8>(products.values + row * products.stride + output);
    load_floats(y, products.scales + output);
#pragma unroll
    for (int i = 0; i < 8; i++) y[i] *= factor * raw[i];
  };

  const int columns = kEpilogue == NINFER_SWIGLU ? products.outputs / 2 : products.outputs;
#pragma unroll 2
  for (int column = threadIdx.x * 8; column < round_up(columns, kWarp * 8); column += kThreads * 8) {
    float y[8];
    if constexpr (kEpilogue == NINFER_ADD_RESIDUAL || kEpilogue == NINFER_SET_RESIDUAL) {
      if (column < columns) load_scaled(y, column);
      write_residual(op.residual, row, columns, column, y, kEpilogue == NINFER_ADD_RESIDUAL);
    } else if (column < columns) {
      if constexpr (kEpilogue == NINFER_SWIGLU) {
        float up[8];
        load_scaled(y, 2 * column);
        load_scaled(up, 2 * column + NINFER_INTERLEAVE_ROWS);
#pragma unroll
        for (int i = 0; i < 8; i++) y[i] = silu(y[i]) * up[i];
      } else {
        load_scaled(y, column);
      }
      const int64_t at = row * op.out_stride + column;
      if (kEpilogue != NINFER_STORE_FP32 && column + 8 <= columns) {
        store_narrowed(static_cast<NinferBf16*>(op.out) + at, y);
        continue;
      }
#pragma unroll
      for (int i = 0; i < 8; i++) {
        if (column + i >= columns) break;
        if constexpr (kEpilogue == NINFER_STORE_FP32) {
          static_cast<float*>(op.out)[at + i] = y[i];
        } else {
          static_cast<NinferBf16*>(op.out)[at + i] = narrow(y[i]);
        }
      }
    }
  }
}

}  // namespace

Multiplier plan_library_products(Gpu& gpu, const NinferMatmul& op, ScratchLayout& layout) {
  // cuBLASLt's fast kernels need aligned rows. What the padding multiplies to is never read.
  const int inputs = op.weights[0].inputs, outputs = total_outputs(op), stride = round_up(outputs, 8);
  const auto expanded = layout.take<NinferBf16>(int64_t(stride) * inputs);
  const auto products = layout.take<NinferBf16>(int64_t(op.rows) * stride);
  const auto scales = layout.take<float>(stride);
  const auto workspace = layout.take<char>(CublasLt::kWorkspaceBytes);

  std::vector<Kernel<NinferMatrix, MatrixLayout, NinferBf16*, float*>> expand;
  for (int i = 0; i < op.weight_count; i++) {
    const auto kernel = with_format(op.weights[i].format, [](auto format) { return expand_weights<decltype(format)>; });
    expand.emplace_back(gpu, kernel, kThreads);
  }
  const CublasLt::Product multiply = gpu.cublaslt->plan(op.rows, stride, inputs);

  return [=, &gpu](const NinferBf16* x, void* scratch) {
    for (int i = 0, first = 0; i < op.weight_count; first += op.weights[i++].outputs) {
      const MatrixLayout matrix(op.weights[i]);
      expand[i](dim3(ceil_div(inputs, kStepColumns), matrix.panels()), op.weights[i], matrix,
                expanded.in(scratch) + int64_t(first) * inputs, scales.in(scratch) + first);
    }
    multiply(x, expanded.in(scratch), products.in(scratch), workspace.in(scratch));
    gpu.fence();
    return Products{products.in(scratch), scales.in(scratch), stride, outputs};
  };
}

Task plan_library_matmul(Gpu& gpu, const NinferMatmul& op) {
  ScratchLayout layout;
  const Multiplier multiply = plan_library_products(gpu, op, layout);
  void (*const epilogues[])(NinferMatmul, Products) = {
      apply_epilogue<NINFER_STORE_BF16>, apply_epilogue<NINFER_STORE_FP32>, apply_epilogue<NINFER_SWIGLU>,
      apply_epilogue<NINFER_ADD_RESIDUAL>, apply_epilogue<NINFER_SET_RESIDUAL>};
  const Kernel finish(gpu, epilogues[op.epilogue], kThreads);
  return {layout.bytes(), [=](void* scratch) { finish(op.rows, op, multiply(op.x, scratch)); }};
}

}  // namespace ninfer::cuda
