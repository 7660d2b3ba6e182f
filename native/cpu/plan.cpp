// The way in to one instruction set's kernels.
#include "kernels.h"

namespace ninfer::cpu::NINFER_ISA {

Task plan_op(const Op& op, ThreadPool& pool) {
  const auto plan = [&pool](const auto& arguments) {
    return Task{scratch_bytes(arguments, pool.threads()),
                [arguments, &pool](void* scratch) { run(arguments, {pool, scratch}); }};
  };
  return std::visit(plan, op);
}

}  // namespace ninfer::cpu::NINFER_ISA
