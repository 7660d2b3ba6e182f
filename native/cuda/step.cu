// The bookkeeping ops of a step: describing its rows, and picking each sequence's last.
#include "gpu.cuh"
#include "ptx.cuh"

namespace ninfer::cuda {
namespace {

constexpr int kThreads = 128;

// A thread for each row, which looks for its sequence.
__global__ void begin_step(NinferBeginStep op) {
  begin_kernel();
  const NinferBatch& batch = op.batch;
  const int index = blockIdx.x * kThreads + threadIdx.x;
  if (index >= batch.row_count) return;
  NinferRow row{-1, 0, 0};
  for (int s = batch.width ? index / batch.width : 0; s < batch.sequence_count; s++) {
    NinferSequence& sequence = batch.sequences[s];
    if (sequence.rows == 0) break;
    const int offset = index - sequence.first_row;
    if (offset >= sequence.rows) continue;
    const int start = op.lanes[sequence.slot].processed;
    if (offset == 0) sequence.start = start;
    row = {sequence.slot, start + offset, op.histories[int64_t(sequence.slot) * op.history_stride + start + offset]};
    break;
  }
  batch.rows[index] = row;
}

// A block for each sequence.
__global__ void copy_last_rows(NinferLastRows op) {
  begin_kernel();
  const NinferSequence sequence = op.batch.sequences[blockIdx.x];
  if (sequence.rows == 0) return;
  const int64_t from = sequence.first_row + sequence.rows - 1, to = blockIdx.x;
  const int chunks = op.width / 8, squares = squares_per_row(op.width);
  for (int i = threadIdx.x; i < chunks; i += kThreads) {
    reinterpret_cast<uint4*>(op.target.values)[to * chunks + i] =
        reinterpret_cast<const uint4*>(op.source.values)[from * chunks + i];
  }
  for (int i = threadIdx.x; i < squares; i += kThreads) {
    op.target.squares[to * squares + i] = op.source.squares[from * squares + i];
  }
}

}  // namespace

Task plan(Gpu& gpu, const NinferBeginStep& op) {
  const Kernel begin(gpu, begin_step, kThreads);
  return {0, [=, &gpu](void*) {
            begin(ceil_div(op.batch.row_count, kThreads), op);
            gpu.fence();
          }};
}

Task plan(Gpu& gpu, const NinferLastRows& op) {
  const Kernel copy(gpu, copy_last_rows, kThreads);
  return {0, [=](void*) { copy(op.batch.sequence_count, op); }};
}

}  // namespace ninfer::cuda
