// Plans attention: which kernel, and how long sequences are split among blocks. Split sequences leave partial results,
// which the kernel here merges in a fixed order.
#include <algorithm>

#include "attention_item.cuh"

namespace ninfer::cuda {
namespace {

constexpr int kMergeThreads = 256;

// A block for each head of each row. Teams of head_size / 4 threads share out the splits.
__global__ void __launch_bounds__(kMergeThreads) merge_splits(const __grid_constant__ AttentionLaunch launch) {
  __shared__ Softmax softmaxes[kMergeThreads];
  __shared__ float4 sums[kMergeThreads];
  const NinferAttention& op = launch.op;
  const WorkDivision& division = launch.division;
  let_next_kernel_start();
  const int row = blockIdx.x, head = blockIdx.y;
  const auto has_row = [&](const NinferSequence& sequence, int) { return row < sequence.first_row + sequence.rows; };
  const SequenceWork work = op.selected ? division.of_row(op, row) : division.find(op, has_row);
  wait_for_inputs();
  if (work.splits <= 1) return;

  const int query = (row - work.sequence.first_row) * division.group + head % division.group;
  const int first_item = work.first_item + query / division.tile_queries * work.splits;
  const int team_size = op.head_size / 4, column = threadIdx.x % team_size * 4;
  Partial<4> partial;
#pragma unroll 8
  for (int split = threadIdx.x / team_size; split < work.splits; split += kMergeThreads / team_size) {
    const int64_t index = launch.split_index(first_item + split, head / division.group, query % division.tile_queries);
    partial.merge(launch.split_softmaxes[index], launch.split_sums + index * op.head_size + column);
  }
  softmaxes[threadIdx.x] = partial.softmax;
  store_floats(&sums[threadIdx.x].x, partial.sums);
  __syncthreads();
  if (threadIdx.x >= team_size) return;
  for (int other = threadIdx.x + team_size; other < kMergeThreads; other += team_size) {
    partial.merge(softmaxes[other], &sums[other].x);
  }
  partial.finish(op, row, head, column);
}

// Up to 16 queries fit in one warp's operand, and the other kernels' smaller blocks start and end sooner.
AttentionKernel choose_kernel(Gpu& gpu, const NinferAttention& op) {
  if (op.selected) return sparse_attention(gpu, op.head_size);
  const int queries = (op.batch.width ? op.batch.width : op.batch.row_count) * (op.query_heads / op.kv_heads);
  if (queries <= 16 && op.key_format != NINFER_KV_BF16) return attention_to_codes(gpu, op.head_size);
  if (queries > 16 && gpu.features.warpgroup_mma) return warpgroup_attention(gpu, op.head_size);
  return portable_attention(gpu, op.head_size, queries);
}

struct Items {
  int count;
  WorkDivision division;
};

// Splits fill the chip once. Decoding splits even a full chip, because one lane may be far longer than the rest.
Items divide(const NinferAttention& op, const AttentionKernel& attend) {
  const NinferBatch& batch = op.batch;
  const int group = op.query_heads / op.kv_heads, tile_queries = attend.tile_queries;
  const int room = attend.kernel.resident_blocks() / op.kv_heads;
  if (op.selected) {
    const int pages = ceil_div((op.budget + 1) * NINFER_BLOCK_TOKENS, kPageTokens);
    const int splits = ceil_div(pages, ceil_div(pages, std::max(room / batch.row_count, 1)));
    return {batch.row_count * splits, {group, tile_queries, 0, splits}};
  }
  const int tiles = batch.width ? batch.sequence_count * ceil_div(batch.width * group, tile_queries)
                                : ceil_div(batch.row_count * group, tile_queries) + batch.sequence_count - 1;
  const int budget = batch.width || 2 * tiles <= room ? std::max(room - tiles, tiles) : 0;
  return {tiles + budget, {group, tile_queries, budget}};
}

}  // namespace

Task plan(Gpu& gpu, const NinferAttention& op) {
  const auto append = plan_append(gpu, op);
  if (op.query_heads == 0) return {0, [=](void*) { append(nullptr); }};
  const AttentionKernel attend = choose_kernel(gpu, op);
  const Kernel merge(gpu, merge_splits, kMergeThreads);
  const Items items = divide(op, attend);
  const WorkDivision division = items.division;
  const bool merges = division.budget || division.row_splits > 1;

  ScratchLayout layout;
  const int64_t split_queries = merges ? int64_t(items.count) * op.kv_heads * attend.tile_queries : 0;
  const auto queries = layout.take<NinferBf16>(int64_t(op.batch.row_count) * op.query_heads * op.head_size);
  const auto softmaxes = layout.take<Softmax>(split_queries);
  const auto sums = layout.take<float>(split_queries * op.head_size);
  return {layout.bytes(), [=](void* scratch) {
            const AttentionLaunch launch{{op}, division, queries.in(scratch), softmaxes.in(scratch), sums.in(scratch)};
            append(queries.in(scratch));
            attend.kernel(items.count * op.kv_heads, launch);
            if (merges) merge(dim3(op.batch.row_count, op.query_heads), launch);
          }};
}

}  // namespace ninfer::cuda
