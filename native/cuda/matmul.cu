// Chooses how a matmul runs.
#include "matmul.cuh"

#include <cudaTypedefs.h>

#include <algorithm>

namespace ninfer::cuda {
namespace {

bool can_expand(const Gpu& gpu, const NinferMatmul& op) {
  // An expanded head would be the largest thing in scratch memory by far.
  constexpr int64_t kMostExpandedWeights = 256 << 20;
  return gpu.cublaslt && int64_t(total_outputs(op)) * op.weights[0].inputs <= kMostExpandedWeights;
}

bool prefers_library(const Gpu& gpu, const NinferMatmul& op) {
  // Up to here, streaming a matrix takes less time than expanding it.
  constexpr int kMostPasses = 6;
  return op.rows > kMostPasses * streamed_rows(gpu, op) && can_expand(gpu, op);
}

// Expanding a matrix once wins in the end where each band would have to apply the scales of groups, or where all the
// results would go through memory as FP32 pieces.
bool prefers_library_to_bands(const Gpu& gpu, const NinferMatmul& op) {
  constexpr int kMostScaledRows = 768, kMostResidualRows = 1536;
  const bool has_groups = std::ranges::any_of(op.weights, op.weights + op.weight_count, &NinferMatrix::group);
  return (has_groups ? op.rows > kMostScaledRows : writes_residual(op) && op.rows > kMostResidualRows) &&
         can_expand(gpu, op);
}

}  // namespace

CUtensorMap map_x(const NinferMatmul& op, int box_rows) {
  static const auto encode = [] {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
          "find the driver's tensor maps");
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  const cuuint64_t width = op.weights[0].inputs;
  const cuuint64_t size[] = {width, cuuint64_t(op.rows)}, row_bytes[] = {width * sizeof(NinferBf16)};
  const cuuint32_t box[] = {kTileColumns, cuuint32_t(box_rows)}, every_element[] = {1, 1};
  CUtensorMap map;
  if (encode(&map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 2, const_cast<NinferBf16*>(op.x), size, row_bytes, box,
             every_element, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_NONE,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) != CUDA_SUCCESS) {
    throw std::runtime_error("CUDA could not describe a matmul's activations");
  }
  return map;
}

Multiplier plan_products(Gpu& gpu, int rows, const NinferMatrix& weight, ScratchLayout& layout) {
  const NinferMatmul op{.rows = rows,
                        .weights = {weight},
                        .weight_count = 1,
                        .epilogue = NINFER_STORE_BF16,
                        .out_stride = weight.outputs};
  if (prefers_library(gpu, op)) return plan_library_products(gpu, op, layout);
  // The streaming matmul is planned with its addresses, which are known only when it runs.
  const auto products = layout.take<NinferBf16>(int64_t(rows) * weight.outputs);
  return [=, &gpu](const NinferBf16* x, void* scratch) {
    NinferMatmul placed = op;
    placed.x = x, placed.out = products.in(scratch);
    plan_streaming_matmul(gpu, placed).run(nullptr);
    return Products{products.in(scratch), nullptr, weight.outputs, weight.outputs};
  };
}

Task plan(Gpu& gpu, const NinferMatmul& op) {
  if (op.narrowing) return plan_narrow_matmul(gpu, op);
  if (op.rows <= streamed_rows(gpu, op)) return plan_streaming_matmul(gpu, op);
  if (!gpu.features.warpgroup_mma) {
    return prefers_library(gpu, op) ? plan_library_matmul(gpu, op) : plan_streaming_matmul(gpu, op);
  }
  if (!prefers_library_to_bands(gpu, op)) return plan_banded_matmul(gpu, op);
  Task task = plan_library_matmul(gpu, op);
  // Scratch memory is sized by the longest step, and must also do for the shorter ones.
  task.scratch_bytes = std::max(task.scratch_bytes, banded_scratch_bytes(gpu, op));
  return task;
}

}  // namespace ninfer::cuda
