// Reads memory as fast as the chip can: the ceiling for decoding.
#include "gpu.cuh"
#include "ptx.cuh"

namespace ninfer::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kLoadsInFlight = 8;

__device__ volatile uint32_t sink;

__global__ void read_once(const uint4* source, int64_t count) {
  begin_kernel();
  const int64_t first = int64_t(blockIdx.x) * kThreads * kLoadsInFlight + threadIdx.x;
  uint32_t digest = 0;
#pragma unroll
  for (int i = 0; i < kLoadsInFlight; i++) {
    const uint4 words = __ldcs(source + min(first + i * kThreads, count - 1));
    digest ^= words.x ^ words.y ^ words.z ^ words.w;
  }
  // The compiler keeps the loads only if something can depend on them.
  if (digest == 0x9E3779B9) sink = digest;
}

}  // namespace

Task plan(Gpu& gpu, const NinferReadMemory& op) {
  const Kernel read(gpu, read_once, kThreads);
  const int64_t count = op.bytes / sizeof(uint4);
  return {
      0, [=](void*) { read(ceil_div(count, kThreads * kLoadsInFlight), static_cast<const uint4*>(op.source), count); }};
}

}  // namespace ninfer::cuda
