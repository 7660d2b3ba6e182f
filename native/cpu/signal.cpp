// Post and wait. The host answers with a plain store, so there is nothing to sleep on: a wait polls.
#include "kernels.h"

namespace ninfer::cpu::NINFER_ISA {

void run(const NinferPost& op, Context) {
  if (!op.enabled || *op.enabled) std::atomic_ref(op.signal->posted)++;
}

void run(const NinferWait& op, Context) {
  using std::chrono::microseconds;
  if (op.enabled && !*op.enabled) return;
  NinferSignal& signal = *op.signal;
  const Clock::time_point start = Clock::now();
  // The difference keeps its sign when the counters wrap.
  while (int32_t(std::atomic_ref(signal.answered) - signal.posted) < 0) {
    const auto waited = std::chrono::duration_cast<microseconds>(Clock::now() - start);
    if (std::atomic_ref(signal.aborted) || waited.count() > op.timeout_microseconds) {
      std::atomic_ref(signal.failed) = 1;
      return;
    }
    if (waited < kSpinTime) {
      relax();
    } else {
      std::this_thread::sleep_for(kSpinTime);
    }
  }
}

}  // namespace ninfer::cpu::NINFER_ISA
