// The bookkeeping ops of a step: describing its rows, and picking out single ones.
#include "../common/lanes.h"
#include "gpu.cuh"
#include "ptx.cuh"

namespace ninfer::cuda {
namespace {

constexpr int kThreads = 640;

// A thread for each row, which looks for its sequence.
__global__ void begin_step(NinferBeginStep op) {
  begin_kernel();
  const NinferBatch& batch = op.batch;
  const int index = blockIdx.x * kThreads + threadIdx.x;
  if (index >= batch.row_count) return;
  NinferRow row = padding_row();
  for (int s = batch.width ? index / batch.width : 0; s < batch.sequence_count; s++) {
    const NinferSequence sequence = opened_sequence(op, s);
    const int offset = index - sequence.first_row;
    if (offset == 0 && (op.members || sequence.rows)) batch.sequences[s] = sequence;
    if (sequence.rows == 0) break;
    if (offset >= sequence.rows) continue;
    row = opened_row(op, sequence, offset);
    break;
  }
  write_row(op, index, row);
}

// By a block.
__device__ void copy_row(NinferBf16* target, const NinferBf16* source, int width) {
  for (int column = threadIdx.x * 8; column < width; column += kThreads * 8) {
    *reinterpret_cast<uint4*>(target + column) = *reinterpret_cast<const uint4*>(source + column);
  }
}

// A block for each sequence.
__global__ void keep_row(NinferKeepRow op) {
  begin_kernel();
  const NinferSequence sequence = op.batch.sequences[blockIdx.x];
  if (sequence.rows == 0) return;
  if (const NinferMark mark = mark_of(op.marks, blockIdx.x); mark.rows) {
    const NinferBf16* last = op.rows + int64_t(sequence.first_row + mark.rows - 1) * op.stride;
    copy_row(advance_bytes(op.kept, mark.slot * op.slot_bytes), last, op.width);
  }
  const int offset = op.save ? op.lanes[sequence.slot].processed - 1 - sequence.start : 0;
  if (offset < 0 || offset >= sequence.rows) return;
  NinferBf16* row = op.rows + int64_t(sequence.first_row + offset) * op.stride;
  NinferBf16* kept = advance_bytes(op.kept, sequence.slot * op.slot_bytes);
  copy_row(op.save ? kept : row, op.save ? row : kept, op.width);
}

// A block for each sequence.
__global__ void copy_last_rows(NinferLastRows op) {
  begin_kernel();
  const NinferSequence sequence = op.batch.sequences[blockIdx.x];
  if (sequence.rows == 0) return;
  const int64_t from = sequence.first_row + sequence.rows - 1, to = blockIdx.x;
  const int squares = squares_per_row(op.width);
  copy_row(op.target.values + to * op.width, op.source.values + from * op.width, op.width);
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

Task plan(Gpu& gpu, const NinferKeepRow& op) {
  const Kernel keep(gpu, keep_row, kThreads);
  return {0, [=](void*) { keep(op.batch.sequence_count, op); }};
}

Task plan(Gpu& gpu, const NinferLastRows& op) {
  const Kernel copy(gpu, copy_last_rows, kThreads);
  return {0, [=](void*) { copy(op.batch.sequence_count, op); }};
}

}  // namespace ninfer::cuda
