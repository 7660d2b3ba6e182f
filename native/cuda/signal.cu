// Post and wait: how a running program and the host take turns. One thread each.
#include "gpu.cuh"
#include "ptx.cuh"

namespace ninfer::cuda {
namespace {

__global__ void post(volatile NinferSignal* signal, const int32_t* enabled) {
  begin_kernel();
  if (enabled && !*enabled) return;
  __threadfence_system();
  signal->posted = signal->posted + 1;
}

__global__ void wait(volatile NinferSignal* signal, const int32_t* enabled, int64_t timeout_microseconds) {
  wait_for_inputs();
  if (enabled && !*enabled) return;
  const uint64_t deadline = nanoseconds() + timeout_microseconds * 1000;
  const uint32_t posted = signal->posted;
  // A difference, because the counters wrap.
  while (int32_t(signal->answered - posted) < 0) {
    if (signal->aborted || nanoseconds() > deadline) {
      signal->failed = 1;
      break;
    }
  }
  __threadfence_system();
}

}  // namespace

Task plan(Gpu& gpu, const NinferPost& op) {
  const Kernel kernel(gpu, post, 1);
  return {0, [=](void*) { kernel(1, op.signal, op.enabled); }};
}

Task plan(Gpu& gpu, const NinferWait& op) {
  const Kernel kernel(gpu, wait, 1);
  return {0, [=, &gpu](void*) {
            kernel(1, op.signal, op.enabled, op.timeout_microseconds);
            gpu.fence();  // the host may have changed anything
          }};
}

}  // namespace ninfer::cuda
