// Reads bytes as fast as the threads can.
#include <algorithm>

#include "kernels.h"

namespace ninfer::cpu::NINFER_ISA {

void run(const NinferReadMemory& op, Context context) {
  constexpr int64_t kRunBytes = 1 << 16, kLineBytes = 64;
  const volatile char* source = static_cast<const char*>(op.source);
  context.pool.for_each(ceil_div(op.bytes, kRunBytes), [&](int index) {
    const int64_t end = std::min(op.bytes, (index + 1) * kRunBytes);
    // One byte brings in its whole cache line.
    for (int64_t i = index * kRunBytes; i < end; i += kLineBytes) static_cast<void>(+source[i]);
  });
}

}  // namespace ninfer::cpu::NINFER_ISA
