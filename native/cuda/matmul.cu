// Chooses how a matmul runs.
#include "matmul.cuh"

namespace ninfer::cuda {

Task plan(Gpu& gpu, const NinferMatmul& op) {
  // Up to here, streaming a matrix takes less time than expanding it.
  constexpr int kMostPasses = 6;
  // An expanded head would be the largest thing in scratch memory by far.
  constexpr int64_t kMostExpandedWeights = 256 << 20;

  const int64_t weights = int64_t(total_outputs(op)) * op.weights[0].inputs;
  const bool expand = gpu.cublaslt && op.rows > kMostPasses * streamed_rows(gpu, op) && weights <= kMostExpandedWeights;
  return expand ? plan_library_matmul(gpu, op) : plan_streaming_matmul(gpu, op);
}

}  // namespace ninfer::cuda
