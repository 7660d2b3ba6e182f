#include <dlfcn.h>
#include <library_types.h>

#include "cublaslt.cuh"

namespace ninfer::cuda {
namespace {

// The little that is used of cuBLASLt's ABI, which is the same in versions 12 and 13.
constexpr int kCompute32F = 68;
constexpr int kTransposeAAttribute = 3;
constexpr int32_t kTransposed = 1;
constexpr int kWorkspaceAttribute = 1;
constexpr int kReductionsAttribute = 3;
constexpr uint32_t kReduceInComputeType = 2;

struct Heuristic {
  uint64_t algorithm[8];
  size_t workspace_bytes;
  int status;
  float waves;
  int reserved[4];
};

template <class... Parameters>
class Function {
 public:
  Function(void* library, const char* name)
      : name_(name), address_(reinterpret_cast<int (*)(Parameters...)>(dlsym(library, name))) {
    if (!address_) throw std::runtime_error(std::string("cuBLASLt has no ") + name);
  }

  void operator()(Parameters... arguments) const {
    if (const int status = address_(arguments...)) {
      throw std::runtime_error(std::string(name_) + " failed with status " + std::to_string(status));
    }
  }

  auto unchecked() const { return address_; }

 private:
  const char* name_;
  int (*address_)(Parameters...);
};

template <class Create, class... Arguments>
std::shared_ptr<void> make(const Create& create, const Function<void*>& destroy, Arguments... arguments) {
  void* object = nullptr;
  create(&object, arguments...);
  return {object, destroy.unchecked()};
}

}  // namespace

struct CublasLt::Functions {
  void* library;
  Function<void**> create{library, "cublasLtCreate"};
  Function<void*> destroy{library, "cublasLtDestroy"};
  Function<void**, int, cudaDataType> create_operation{library, "cublasLtMatmulDescCreate"};
  Function<void*, int, const void*, size_t> set_operation{library, "cublasLtMatmulDescSetAttribute"};
  Function<void*> destroy_operation{library, "cublasLtMatmulDescDestroy"};
  Function<void**, cudaDataType, uint64_t, uint64_t, int64_t> create_layout{library, "cublasLtMatrixLayoutCreate"};
  Function<void*> destroy_layout{library, "cublasLtMatrixLayoutDestroy"};
  Function<void**> create_preference{library, "cublasLtMatmulPreferenceCreate"};
  Function<void*, int, const void*, size_t> set_preference{library, "cublasLtMatmulPreferenceSetAttribute"};
  Function<void*> destroy_preference{library, "cublasLtMatmulPreferenceDestroy"};
  Function<void*, void*, void*, void*, void*, void*, void*, int, Heuristic*, int*> suggest{
      library, "cublasLtMatmulAlgoGetHeuristic"};
  Function<void*, void*, const float*, const void*, void*, const void*, void*, const float*, const void*, void*, void*,
           void*, const void*, void*, size_t, cudaStream_t>
      multiply{library, "cublasLtMatmul"};
};

CublasLt::CublasLt(const char* path, cudaStream_t stream) : stream_(stream) {
  // It stays loaded: unloading a library with CUDA code under a live context is not safe.
  void* library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  if (!library) throw std::runtime_error(std::string("cannot load cuBLASLt: ") + dlerror());
  call_.reset(new Functions{library});
  call_->create(&handle_);
}

CublasLt::~CublasLt() { call_->destroy.unchecked()(handle_); }

CublasLt::Product CublasLt::plan(int rows, int outputs, int inputs) {
  Product& product = products_[{rows, outputs, inputs}];
  if (!product) product = choose(rows, outputs, inputs);
  return product;
}

CublasLt::Product CublasLt::choose(int rows, int outputs, int inputs) const {
  // cuBLASLt is column-major, so it is asked for y^T = w * x^T.
  const auto layout = [&](int height, int width) {
    return make(call_->create_layout, call_->destroy_layout, CUDA_R_16BF, height, width, height);
  };
  const auto w_layout = layout(inputs, outputs), x_layout = layout(inputs, rows), y_layout = layout(outputs, rows);
  const auto operation = make(call_->create_operation, call_->destroy_operation, kCompute32F, CUDA_R_32F);
  call_->set_operation(operation.get(), kTransposeAAttribute, &kTransposed, sizeof kTransposed);

  const auto preference = make(call_->create_preference, call_->destroy_preference);
  call_->set_preference(preference.get(), kWorkspaceAttribute, &kWorkspaceBytes, sizeof kWorkspaceBytes);
  call_->set_preference(preference.get(), kReductionsAttribute, &kReduceInComputeType, sizeof kReduceInComputeType);
  Heuristic best;
  int found = 0;
  call_->suggest(handle_, operation.get(), w_layout.get(), x_layout.get(), y_layout.get(), y_layout.get(),
                 preference.get(), 1, &best, &found);
  if (!found) throw std::runtime_error("cuBLASLt has no kernel for a matmul's shape");

  return [=, this](const NinferBf16* x, const NinferBf16* w, NinferBf16* y, void* workspace) {
    const float one = 1, zero = 0;
    call_->multiply(handle_, operation.get(), &one, w, w_layout.get(), x, x_layout.get(), &zero, y, y_layout.get(), y,
                    y_layout.get(), best.algorithm, workspace, kWorkspaceBytes, stream_);
  };
}

}  // namespace ninfer::cuda
