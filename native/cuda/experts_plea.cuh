// The device's side of the talk with the host about experts that it lacks: see NinferPlea.
#pragma once

#include "../common/abi.h"
#include "ptx.cuh"

namespace ninfer::cuda {

// Polls until a miss's verdict is no longer `pending`. If the host has aborted or the time is up, it is lost.
__device__ inline uint64_t await_verdict(const NinferMailbox& mailbox, int miss, uint64_t pending) {
  volatile NinferPlea& plea = *mailbox.plea;
  const uint64_t deadline = nanoseconds() + mailbox.timeout_microseconds * 1000;
  for (;;) {
    // All three reads cross the bus together.
    const uint64_t verdict = plea.misses[miss].verdict;
    const bool given_up = plea.aborted | plea.failed;
    if (verdict != pending) {
      __threadfence_system();
      return verdict;
    }
    if (given_up || nanoseconds() > deadline) {
      plea.failed = 1;
      return NINFER_LOST;
    }
  }
}

__device__ inline void report_fetch(const NinferMailbox& mailbox, uint64_t start) {
  if (start) mailbox.plea->fetch_nanoseconds = nanoseconds() - start;
}

// By a whole block, which has written the misses and their pairs.
__device__ inline void plead(const NinferExperts& op, const float* factors, int misses) {
  const NinferMailbox& mailbox = op.mailbox;
  volatile NinferPlea& plea = *mailbox.plea;
  const bool failed = threadIdx.x == 0 && plea.failed;
  const auto* x = reinterpret_cast<const uint4*>(op.residual.normed.values);
#pragma unroll 4
  for (int i = threadIdx.x; i < op.batch.row_count * op.first.gate_up.inputs / 8; i += blockDim.x) {
    reinterpret_cast<uint4*>(mailbox.x)[i] = x[i];
  }
  for (int row = threadIdx.x; row < op.batch.row_count; row += blockDim.x) mailbox.factors[row] = factors[row];
  if (threadIdx.x == 0) plea.layer = op.layer;
  __syncthreads();
  if (threadIdx.x || failed) return;
  __threadfence_system();
  plea.miss_count = misses;
}

}  // namespace ninfer::cuda
