// For kernels with a block for each stream of each row, and a thread for each 8 of its columns.
#pragma once

#include "numeric.cuh"

namespace ninfer::cuda {

constexpr int kStreamThreads = NINFER_WIDEST_STREAM / 8;

class StreamShare {
 public:
  __device__ explicit StreamShare(const NinferStreams& streams) : width_(streams.width) {}

  __device__ static int64_t row() { return blockIdx.x / NINFER_STREAMS; }
  __device__ static int stream() { return blockIdx.x % NINFER_STREAMS; }
  __device__ static int column() { return threadIdx.x * 8; }
  __device__ int wide_column() const { return stream() * width_ + column(); }
  __device__ int64_t element() const { return row() * NINFER_STREAMS * width_ + wide_column(); }
  __device__ bool present() const { return column() < width_; }

  // These give zeros past the stream's end.
  __device__ __forceinline__ void load(float (&x)[8], const float* source) const {
#pragma unroll
    for (float& value : x) value = 0;
    if (present()) load_floats(x, source);
  }

  __device__ __forceinline__ void load(float (&x)[8], const NinferBf16* source) const {
    const Packed<8> packed = present() ? load_packed<8>(source) : Packed<8>{};
#pragma unroll
    for (int i = 0; i < 8; i++) x[i] = packed[i];
  }

  // By the whole block.
  __device__ __forceinline__ void normalise(float (&x)[8], const float (&weights)[8], float eps) const {
    const float factor = rsqrtf(block_sum<kStreamThreads>(dot(x, x)) / width_ + eps);
#pragma unroll
    for (int i = 0; i < 8; i++) x[i] *= factor * weights[i];
  }

 private:
  int width_;
};

}  // namespace ninfer::cuda
