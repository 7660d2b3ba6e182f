// y[i] = (base[0] + dynamic[i, 0]) * x[i] + (base[1] + dynamic[i, 1]) * x[i - 1], within each sequence.
//
// Mapping:  a thread takes a row. A vector never spans two groups, so its dynamic weight is one number.
#include "kernels.h"
#include "residual.h"

namespace ninfer::cpu::NINFER_ISA {

static_assert(NINFER_BLOCK_CONV_GROUP % kLanes == 0);

void run(const NinferBlockConv& op, Context context) {
  const int groups = op.width / NINFER_BLOCK_CONV_GROUP;
  context.pool.for_each(used_sequences(op.batch).size() * op.batch.width, [&](int64_t row) {
    const int taps = row % op.batch.width ? 2 : 1;
    float factors[2];
    for (int tap = 0; tap < taps; tap++) factors[tap] = norm_factor(op.squares, row - tap, op.width, op.eps);
    for (int column = 0; column < op.width; column += kLanes) {
      const int64_t at = row * op.width + column;
      Floats y{};
      for (int tap = 0; tap < taps; tap++) {
        const float dynamic = op.dynamic[row * op.dynamic_stride + tap * groups + column / NINFER_BLOCK_CONV_GROUP];
        y += (load(op.base + tap * op.width + column) + dynamic) * load(op.x + at - tap * op.width) * factors[tap];
      }
      op.out ? store(op.out + at, y) : store(op.residual.values + at, load(op.residual.values + at) + y);
    }
    if (!op.out) write_normed(op.residual, row, op.width);
  });
}

}  // namespace ninfer::cpu::NINFER_ISA
