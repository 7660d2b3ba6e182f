// The indexer of sparse attention: makes queries and block keys, scores the blocks, and selects the best.
//
// Bound:   latency when decoding, and L2 in a prefill.
// Mapping: a warp scores 8 rows against a page of 16 keys, straight from global memory. A block selects for one row, by
//          finding the last selected score digit by digit. Scores are never negative, so their bits sort as they do.
#include <algorithm>

#include "../common/lanes.h"
#include "gpu.cuh"
#include "ptx.cuh"
#include "rotary.cuh"

namespace ninfer::cuda {
namespace {

constexpr int kHeadSize = NINFER_INDEX_HEAD_SIZE, kHeads = NINFER_INDEX_HEADS;
constexpr int kPageBlocks = NINFER_PAGE_TOKENS / NINFER_BLOCK_TOKENS;
constexpr int kScoreWarps = 4, kScoreRows = 8;
constexpr int kSelectThreads = 512;
constexpr int64_t kMostScoreBytes = 128 << 20;

struct Index : NinferIndex {
  NinferBf16* queries;  // [rows, kHeads, kHeadSize]
  float* scores;        // [the rows of a pass, most_blocks()]

  __host__ __device__ int most_blocks() const { return batch.page_table_stride * kPageBlocks; }

  __device__ const NinferBf16* raw_key(int64_t row) const {
    return projected + row * projected_stride + (selected ? kHeads * kHeadSize : 0);
  }

  __device__ NinferRawKey& kept(int slot, int position) const {
    return advance_bytes(ring, slot * slot_bytes)[position % ring_rows];
  }

  __device__ NinferBf16* page(int slot, int number) const {
    return advance_bytes(pages, batch.page_tables[int64_t(slot) * batch.page_table_stride + number] * page_bytes);
  }
};

// By a warp.
__device__ void keep_raw_key(const Index& op, int index) {
  const NinferRow& row = op.batch.rows[index];
  if (row.slot < 0 || is_displaced(op.batch, index, op.ring_rows)) return;
  NinferRawKey& kept = op.kept(row.slot, row.position);
  *reinterpret_cast<Packed<4>*>(kept.key + 4 * lane_index()) = load_packed<4>(op.raw_key(index) + 4 * lane_index());
  if (lane_index() < 3) kept.lags[lane_index()] = row.lags[lane_index()];
}

// A kernel of its own for a prefill, whose last rows overwrite what its first ones read.
__global__ void keep_raw_keys(const __grid_constant__ Index op) {
  begin_kernel();
  keep_raw_key(op, blockIdx.x);
}

// A block for each row. Its first warp makes the key of a block that the row completes, and the others a query each.
__global__ void __launch_bounds__((1 + kHeads) * kWarp) make_heads(const __grid_constant__ Index op) {
  constexpr int kEarlier = NINFER_BLOCK_TOKENS - 1;
  __shared__ float staged[1 + kHeads][kHeadSize];
  __shared__ float2 turns[1 + kHeads][kHeadSize / 2];
  let_next_kernel_start();
  const int index = blockIdx.x, first = 4 * lane_index(), head = warp_index() - 1;
  const NinferRow row = op.batch.rows[index];
  const bool is_key = head < 0, works = is_key ? row.position % NINFER_BLOCK_TOKENS == kEarlier : bool(op.selected);
  float weights[4];
  if (row.slot >= 0 && works) {
    NinferRow turned = row;
    if (is_key) {
      turned.position -= kEarlier;
      const int32_t* lags = is_in_batch(op.batch, index, kEarlier) ? op.batch.rows[index - kEarlier].lags
                                                                   : op.kept(row.slot, turned.position).lags;
      turned.lags[0] = lags[0], turned.lags[1] = lags[1], turned.lags[2] = lags[2];
    }
    for (int j = lane_index(); j < op.rotary_pairs; j += kWarp) turns[warp_index()][j] = turn_of(op, turned, j);
    load_floats(weights, (is_key ? op.key_norm : op.query_norm) + first);
  }
  wait_for_inputs();
  if (is_key && op.batch.width) keep_raw_key(op, index);
  if (row.slot < 0 || !works) return;

  float x[4] = {};
#pragma unroll
  for (int back = kEarlier; back >= 0; back--) {
    if (back && !is_key) continue;
    const NinferBf16* source = !is_key ? op.projected + int64_t(index) * op.projected_stride + head * kHeadSize
                               : is_in_batch(op.batch, index, back) ? op.raw_key(index - back)
                                                                    : op.kept(row.slot, row.position - back).key;
    const Packed<4> packed = load_packed<4>(source + first);
#pragma unroll
    for (int i = 0; i < 4; i++) x[i] += is_key ? packed[i] / NINFER_BLOCK_TOKENS : packed[i];
  }
  const float factor = rsqrtf(warp_sum(dot(x, x)) / kHeadSize + op.eps);
#pragma unroll
  for (int i = 0; i < 4; i++) x[i] *= factor * weights[i];
  rotate(x, turns[warp_index()], op.rotary_pairs, staged[warp_index()]);
  const int block = row.position / NINFER_BLOCK_TOKENS;
  NinferBf16* target = is_key ? op.page(row.slot, block / kPageBlocks) + block % kPageBlocks * kHeadSize
                              : op.queries + (int64_t(index) * kHeads + head) * kHeadSize;
  store_narrowed(target + first, x);
}

// A lane's share of a query or a key. Both are permuted alike, so that every load is 16 bytes.
struct HeadShare {
  Packed<8> pieces[4];

  __device__ __forceinline__ void load(const NinferBf16* head) {
#pragma unroll
    for (int i = 0; i < 4; i++) pieces[i] = load_packed<8>(head + (4 * i + lane_index() % 4) * 8);
  }

  __device__ uint32_t pair(int i) const { return pieces[i / 4].pairs[i % 4]; }
};

// Two heads of a row are rows g and g + 8 of an operand, so one lane has all that make up a score.
__device__ __forceinline__ float2 score_keys(const HeadShare (&queries)[kHeads], const HeadShare& key) {
  float2 scores{};
#pragma unroll
  for (int head = 0; head < kHeads; head += 2) {
    const HeadShare &upper = queries[head], &lower = queries[head + 1];
    float sums[4] = {};
#pragma unroll
    for (int i = 0; i < kHeadSize / 8; i += 2) {
      mma(sums, {upper.pair(i), lower.pair(i), upper.pair(i + 1), lower.pair(i + 1)}, key.pair(i), key.pair(i + 1));
    }
    scores.x += fmaxf(sums[0], 0) + fmaxf(sums[2], 0), scores.y += fmaxf(sums[1], 0) + fmaxf(sums[3], 0);
  }
  return scores;
}

// The grid is [groups of 8 rows, shares of the pages]. A group's sequences take turns.
__global__ void __launch_bounds__(kScoreWarps* kWarp)
    score_blocks(const __grid_constant__ Index op, int first_row, int rows) {
  begin_kernel();
  const int own = blockIdx.x * kScoreRows + lane_index() / 4, index = first_row + min(own, rows - 1);
  const NinferRow row = op.batch.rows[index];
  const int blocks =
      own < rows && row.slot >= 0 && complete_blocks(row.position) > op.budget ? complete_blocks(row.position) : 0;
  HeadShare queries[kHeads];
#pragma unroll
  for (int head = 0; head < kHeads; head++)
    queries[head].load(op.queries + (int64_t(index) * kHeads + head) * kHeadSize);

  for (uint32_t waiting = __ballot_sync(kAllLanes, blocks); waiting;) {
    const int slot = __shfl_sync(kAllLanes, row.slot, __ffs(waiting) - 1);
    const bool takes_part = blocks && row.slot == slot;
    const int pages = ceil_div(__reduce_max_sync(kAllLanes, takes_part ? blocks : 0), kPageBlocks);
    waiting &= ~__ballot_sync(kAllLanes, takes_part);
    for (int page = blockIdx.y * kScoreWarps + warp_index(); page < pages; page += gridDim.y * kScoreWarps) {
      HeadShare keys[2];
#pragma unroll
      for (int half = 0; half < 2; half++)
        keys[half].load(op.page(slot, page) + (half * 8 + lane_index() / 4) * kHeadSize);
      float* target = op.scores + int64_t(own) * op.most_blocks() + page * kPageBlocks + lane_index() % 4 * 2;
#pragma unroll
      for (int half = 0; half < 2; half++) {
        const float2 scores = score_keys(queries, keys[half]);
        if (takes_part) *reinterpret_cast<float2*>(target + half * 8) = scores;
      }
    }
  }
}

// The lowest score that is selected, and how many of its equals are.
struct Cut {
  uint32_t score;
  int equals;
};

class Selector {
 public:
  __device__ Selector(const float* scores, int count)
      : scores_(reinterpret_cast<const uint4*>(scores)),
        count_(count),
        each_(round_up(ceil_div(count, kSelectThreads), 4)) {}

  __device__ __forceinline__ Cut find_cut(int budget) const {
    constexpr int kDigitBits = 11, kThreadBins = (1 << kDigitBits) / kSelectThreads;
    __shared__ int bins[1 << kDigitBits];
    __shared__ Cut found;
    Cut cut{0, budget};
    for (int known = 31; known > 0; known -= kDigitBits) {  // the bits from `known` up are
      const int shift = max(known - kDigitBits, 0), top = (1 << kDigitBits) - 1 - threadIdx.x * kThreadBins;
#pragma unroll
      for (int i = 0; i < kThreadBins; i++) bins[top - i] = 0;
      __syncthreads();
      for_each_own([&](int, uint32_t score) {
        if (score >> known == cut.score >> known) atomicAdd(&bins[(score ^ cut.score) >> shift], 1);
      });
      __syncthreads();
      int own = 0;
#pragma unroll
      for (int i = 0; i < kThreadBins; i++) own += bins[top - i];
      int2 total;
      int left = cut.equals - sum_before<kSelectThreads>({own, 0}, total).x;
#pragma unroll
      for (int i = 0; i < kThreadBins; left -= bins[top - i++]) {
        if (left > 0 && left <= bins[top - i]) found = {cut.score | (top - i) << shift, left};
      }
      __syncthreads();
      cut = found;
    }
    return cut;
  }

  __device__ __forceinline__ void write(int32_t* selected, Cut cut) const {
    int2 own{}, total;  // above the cut, and at it
    for_each_own([&](int, uint32_t score) { own.x += score > cut.score, own.y += score == cut.score; });
    int2 before = sum_before<kSelectThreads>(own, total);
    for_each_own([&](int block, uint32_t score) {
      const bool taken = score > cut.score || (score == cut.score && before.y < cut.equals);
      if (taken) selected[before.x + min(before.y, cut.equals)] = block;
      before.x += score > cut.score, before.y += score == cut.score;
    });
  }

 private:
  // A thread has one run of blocks.
  template <class Body>
  __device__ __forceinline__ void for_each_own(Body body) const {
    constexpr int kAtOnce = 4;
    const int end = min(int(threadIdx.x + 1) * each_, count_);
    for (int first = threadIdx.x * each_; first < end; first += 4 * kAtOnce) {
      uint4 loaded[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; i++) loaded[i] = scores_[min(first + 4 * i, end - 1) / 4];
#pragma unroll
      for (int i = 0; i < 4 * kAtOnce; i++) {
        const uint4& four = loaded[i / 4];
        if (first + i < end) body(first + i, i % 4 == 0 ? four.x : i % 4 == 1 ? four.y : i % 4 == 2 ? four.z : four.w);
      }
    }
  }

  const uint4* scores_;
  int count_, each_;
};

__global__ void __launch_bounds__(kSelectThreads) select_blocks(const __grid_constant__ Index op, int first_row) {
  begin_kernel();
  const int64_t index = first_row + blockIdx.x;
  const NinferRow row = op.batch.rows[index];
  if (row.slot < 0) return;
  int32_t* selected = op.selected + index * op.budget;
  const int blocks = complete_blocks(row.position);
  if (blocks <= op.budget) {
    static_assert(kSelectThreads >= NINFER_MOST_SELECTED);
    if (threadIdx.x < blocks) selected[threadIdx.x] = threadIdx.x;
    return;
  }
  const Selector selector(op.scores + int64_t(blockIdx.x) * op.most_blocks(), blocks);
  selector.write(selected, selector.find_cut(op.budget));
}

}  // namespace

Task plan(Gpu& gpu, const NinferIndex& op) {
  const int rows = op.batch.row_count, query_rows = op.selected ? rows : 0;
  const int64_t row_scores = Index{op}.most_blocks();
  const int pass_rows =
      std::min<int64_t>(query_rows, round_up(kMostScoreBytes / sizeof(float) / row_scores, kScoreRows));
  ScratchLayout layout;
  const auto queries = layout.take<NinferBf16>(int64_t(query_rows) * kHeads * kHeadSize);
  const auto scores = layout.take<float>(pass_rows * row_scores);
  const Kernel make(gpu, make_heads, (1 + kHeads) * kWarp), keep(gpu, keep_raw_keys, kWarp);
  const Kernel score(gpu, score_blocks, kScoreWarps * kWarp);
  const Kernel select(gpu, select_blocks, kSelectThreads);
  return {layout.bytes(), [=, room = score.resident_blocks()](void* scratch) {
            const Index index{op, queries.in(scratch), scores.in(scratch)};
            make(rows, index);
            if (op.batch.width == 0) keep(rows, index);
            for (int first = 0; first < query_rows; first += pass_rows) {
              const int count = std::min(pass_rows, rows - first), groups = ceil_div(count, kScoreRows);
              const int shares = std::min(ceil_div(room, groups), ceil_div(op.batch.page_table_stride, kScoreWarps));
              score(dim3(groups, shares), index, first, count);
              select(count, index, first);
            }
          }};
}

}  // namespace ninfer::cuda
