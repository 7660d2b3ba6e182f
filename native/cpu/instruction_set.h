// The ways in to the kernels, which are compiled once for each instruction set.
#pragma once

#include "../common/device.h"
#include "expert_jobs.h"
#include "thread_pool.h"

namespace ninfer::cpu {

using Planner = Task(const Op& op, ThreadPool& pool);

struct JobKernel {
  ComputeJobs* compute;
  JobScratchBytes* scratch_bytes;
};

struct InstructionSet {
  const char* device_name;
  Planner* plan;
  JobKernel tiled_jobs;  // for experts in a GPU's layout
  JobKernel panel_jobs;  // and in that of layout.h. Its scratch memory is sized for all of the mailbox's pairs
};

#define NINFER_DECLARE_KERNELS(isa, name)                                                                         \
  namespace isa {                                                                                                 \
  Planner plan_op;                                                                                                \
  ComputeJobs compute_panel_jobs;                                                                                 \
  JobScratchBytes panel_scratch_bytes;                                                                            \
  inline InstructionSet kernels() {                                                                               \
    return {name, plan_op, {compute_tiled_jobs, tiled_scratch_bytes}, {compute_panel_jobs, panel_scratch_bytes}}; \
  }                                                                                                               \
  }

NINFER_DECLARE_KERNELS(baseline, "CPU")
NINFER_DECLARE_KERNELS(avx2, "CPU (AVX2)")
NINFER_DECLARE_KERNELS(avx512, "CPU (AVX-512)")
#undef NINFER_DECLARE_KERNELS

inline InstructionSet best_instruction_set([[maybe_unused]] bool portable) {
#ifdef __x86_64__
  if (!portable && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    return avx512::kernels();
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return avx2::kernels();
#endif
  return baseline::kernels();
}

}  // namespace ninfer::cpu
