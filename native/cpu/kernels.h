// The kernels, written once and compiled for each instruction set into the namespace NINFER_ISA.
//
// Their files are compiled as one unit. They must have no dynamic initialisers, which would run on every CPU.
#pragma once

#include "../common/device.h"
#include "simd.h"
#include "thread_pool.h"

namespace ninfer::cpu::NINFER_ISA {

// What a kernel runs with.
struct Context {
  ThreadPool& pool;
  void* scratch;
};

void run(const NinferPack& op, Context context);
void run(const NinferQuantize& op, Context context);
void run(const NinferRandomFill& op, Context context);
void run(const NinferReadMemory& op, Context context);
void run(const NinferBeginStep& op, Context context);
void run(const NinferEmbed& op, Context context);
void run(const NinferMatmul& op, Context context);
void run(const NinferLastRows& op, Context context);
void run(const NinferAttention& op, Context context);
void run(const NinferDeltaRule& op, Context context);
void run(const NinferSample& op, Context context);
void run(const NinferPost& op, Context context);
void run(const NinferWait& op, Context context);

int64_t scratch_bytes(const NinferMatmul& op, int threads);
int64_t scratch_bytes(const NinferAttention& op, int threads);
int64_t scratch_bytes(const NinferSample& op, int threads);
int64_t scratch_bytes(const auto&, int) { return 0; }

}  // namespace ninfer::cpu::NINFER_ISA
