// cuBLASLt, opened at run time so that the library builds and loads without it.
#pragma once

#include <functional>
#include <map>
#include <tuple>

#include "gpu.cuh"

namespace ninfer::cuda {

class CublasLt {
 public:
  static constexpr int64_t kWorkspaceBytes = 32 << 20;

  // y[rows, outputs] = x[rows, inputs] * w[outputs, inputs]^T, in BF16 with FP32 sums.
  using Product = std::function<void(const NinferBf16* x, const NinferBf16* w, NinferBf16* y, void* workspace)>;

  CublasLt(const char* path, cudaStream_t stream);
  ~CublasLt();

  Product plan(int rows, int outputs, int inputs);

 private:
  struct Functions;

  Product choose(int rows, int outputs, int inputs) const;

  std::unique_ptr<const Functions> call_;
  void* handle_ = nullptr;
  cudaStream_t stream_;
  std::map<std::tuple<int, int, int>, Product> products_;
};

}  // namespace ninfer::cuda
