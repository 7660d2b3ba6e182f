// out = x after up to two RMSNorms.
//
// Mapping:  a thread takes a row, which stays in FP32 in scratch between the norms.
#include "kernels.h"

namespace ninfer::cpu::NINFER_ISA {

int64_t scratch_bytes(const NinferNorm& op, int) { return sizeof(float) * op.rows * op.width; }

void run(const NinferNorm& op, Context context) {
  context.pool.for_each(op.rows, [&](int64_t row) {
    float* values = static_cast<float*>(context.scratch) + row * op.width;
    std::copy_n(op.x + row * op.width, op.width, values);
    for (const float* weight : {op.first_weight, op.second_weight}) {
      if (weight) rms_normalise(values, weight, op.width, op.eps);
    }
    convert(values, op.width, op.out + row * op.out_stride);
  });
}

}  // namespace ninfer::cpu::NINFER_ISA
