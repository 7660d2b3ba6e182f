// A tower's linear layer: either matmul into scratch memory, then one pass for the bias and the activation.
//
// Bound:   the tensor cores, and then memory.
// Mapping: in that pass, a warp for each row and a lane for each 8 columns at a time.
#include "matmul.cuh"
#include "ptx.cuh"

namespace ninfer::cuda {
namespace {

constexpr int kWarps = 4;

template <int kActivation>
__device__ __forceinline__ float activated(float y) {
  if (kActivation == NINFER_GELU) return 0.5f * y * erfcf(-y * float(M_SQRT1_2));
  if (kActivation == NINFER_GELU_TANH) return y * sigmoid(float(M_2_SQRTPI * M_SQRT2) * (y + 0.044715f * y * y * y));
  return y;
}

class Row {
 public:
  __device__ Row(const NinferAffine& op, const Products& products, int64_t row)
      : op_(op), products_(products), row_(row), first_(row * width()) {}

  template <int kActivation>
  __device__ __forceinline__ void activate() const {
    for_each_chunk([&](int column) {
      float y[8];
      load_biased(y, column);
#pragma unroll
      for (float& value : y) value = activated<kActivation>(value);
      store_narrowed(op_.out + first_ + column, y);
    });
  }

  // The second and third passes read back what the lane itself has just written.
  __device__ __forceinline__ void add_and_normalise() const {
    float* residual = op_.residual + first_;
    float x[8], sum = 0, squares = 0;
    for_each_chunk([&](int column) {
      float y[8];
      load_biased(y, column);
      load_floats(x, residual + column);
#pragma unroll
      for (int i = 0; i < 8; i++) sum += x[i] += y[i];
      store_floats(residual + column, x);
    });
    const float mean = warp_sum(sum) / width();
    const auto load_centred = [&](int column) {
      load_floats(x, residual + column);
#pragma unroll
      for (float& value : x) value -= mean;
    };
    for_each_chunk([&](int column) { load_centred(column), squares += dot(x, x); });
    const float factor = rsqrtf(warp_sum(squares) / width() + op_.eps);
    for_each_chunk([&](int column) {
      float weights[8], biases[8];
      load_centred(column);
      load_floats(weights, op_.norm_weight + column);
      load_floats(biases, op_.norm_bias + column);
#pragma unroll
      for (int i = 0; i < 8; i++) x[i] = fmaf(x[i] * factor, weights[i], biases[i]);
      store_narrowed(op_.out + first_ + column, x);
    });
  }

 private:
  __device__ int width() const { return op_.weight.outputs; }

  template <class Body>
  __device__ __forceinline__ void for_each_chunk(Body body) const {
    for (int column = lane_index() * 8; column < width(); column += kWarp * 8) body(column);
  }

  __device__ __forceinline__ void load_biased(float (&y)[8], int column) const {
    float biases[8];
    products_.load(y, row_, column);
    load_floats(biases, op_.bias + column);
#pragma unroll
    for (int i = 0; i < 8; i++) y[i] += biases[i];
  }

  const NinferAffine& op_;
  Products products_;
  int64_t row_, first_;
};

template <int kActivation>
__global__ void __launch_bounds__(kWarps* kWarp)
    finish_rows(const __grid_constant__ NinferAffine op, Products products) {
  begin_kernel();
  const int index = blockIdx.x * kWarps + warp_index();
  if (index >= op.rows) return;
  const Row row(op, products, index);
  kActivation == NINFER_ADD_LAYER_NORM ? row.add_and_normalise() : row.activate<kActivation>();
}

}  // namespace

Task plan(Gpu& gpu, const NinferAffine& op) {
  ScratchLayout layout;
  const Multiplier multiply = plan_products(gpu, op.rows, op.weight, layout);
  void (*const kernels[])(NinferAffine, Products) = {finish_rows<NINFER_IDENTITY>, finish_rows<NINFER_GELU>,
                                                     finish_rows<NINFER_GELU_TANH>, finish_rows<NINFER_ADD_LAYER_NORM>};
  const Kernel finish(gpu, kernels[op.activation], kWarps * kWarp);
  return {layout.bytes(), [=](void* scratch) { finish(ceil_div(op.rows, kWarps), op, multiply(op.x, scratch)); }};
}

}  // namespace ninfer::cuda
