// Flash attention over pages, for decoding and prefill alike.
//
// Bound:   memory when decoding, where each key and value is read once for all its query heads; else the tensor cores.
// Mapping: a block takes one item (see attention.cuh) of one KV head, a page at a time. Its four warps have 16 queries
//          each; when the tile has fewer, they share out the page's keys instead. Split sequences leave partial
//          results, which a second kernel merges in a fixed order.
// Layout:  scores are in powers of two. Tiles in shared memory are swizzled.
#include <algorithm>

#include "attention.cuh"
#include "ptx.cuh"

namespace ninfer::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarp;
constexpr int kMergeThreads = 256;
constexpr int kPageTokens = NINFER_PAGE_TOKENS;
constexpr float kLowestScore = -1e30f;  // not infinite, so that differences stay numbers

// A softmax in progress: the highest score, and the sum of 2^(score - highest).
struct alignas(8) Softmax {
  float highest = kLowestScore;
  float total = 0;
};

// Four columns of one query's result, over some of the keys.
struct Partial {
  Softmax softmax;
  float sums[4] = {};

  __device__ void merge(Softmax other, const float* other_sums) {
    float theirs[4];
    load_floats(theirs, other_sums);
    const float highest = fmaxf(softmax.highest, other.highest);
    const float own_weight = exp2f(softmax.highest - highest), other_weight = exp2f(other.highest - highest);
    softmax = {highest, softmax.total * own_weight + other.total * other_weight};
#pragma unroll
    for (int i = 0; i < 4; i++) sums[i] = sums[i] * own_weight + theirs[i] * other_weight;
  }

  __device__ void finish(const NinferAttention& op, int64_t row, int head, int column) {
    float factors[4] = {1, 1, 1, 1};
    if (op.gated) {
      const auto gates =
          load_packed<4>(op.projected + row * op.projected_stride + (2 * head + 1) * op.head_size + column);
#pragma unroll
      for (int i = 0; i < 4; i++) factors[i] = sigmoid(gates[i]);
    }
#pragma unroll
    for (int i = 0; i < 4; i++) sums[i] *= __fdividef(factors[i], softmax.total);
    store_narrowed(op.out + (row * op.query_heads + head) * op.head_size + column, sums);
  }
};

struct Launch {
  NinferAttention op;
  WorkDivision division;
  const NinferBf16* queries;
  Softmax* split_softmaxes;  // [items, kv_heads, tile queries]
  float* split_sums;         // the same, by head_size

  __device__ int64_t split_index(int item, int kv_head, int query) const {
    return (int64_t(item) * op.kv_heads + kv_head) * division.tile_queries + query;
  }
};

template <int kHeadSize, int kRows>
struct SwizzledTile {
  static constexpr int kChunks = kHeadSize / 8;
  uint4 chunks[kRows][kChunks];

  __device__ uint4* at(int row, int chunk) { return &chunks[row][swizzled_chunk(row, chunk)]; }

  // By the whole block. Rows that are not `present` become zeros.
  template <class RowAddress>
  __device__ void fetch(KeyRange present, RowAddress row_address) {
    const int chunk = threadIdx.x % kChunks;
#pragma unroll
    for (int i = 0; i < kRows; i += kThreads / kChunks) {
      const int row = i + threadIdx.x / kChunks;
      copy_async(at(row, chunk), row_address(present.has(row) ? row : 0) + chunk * 8, present.has(row));
    }
  }
};

template <int kHeadSize, int kQueryWarps>
union SharedMemory {
  struct {
    SwizzledTile<kHeadSize, kPageTokens> keys, values;
    SwizzledTile<kHeadSize, kQueryWarps * 16> queries;
  } tiles;
  struct {
    float sums[kWarps * 16][kHeadSize + 8];
    Softmax softmaxes[kWarps * 16];
  } results;
};

// One warp's 16 queries against its kKeys keys of each page. A lane has queries g and g + 8.
template <int kHeadSize, int kKeys>
struct WarpAttention {
  float scores[kKeys / 8][4];
  float sums[kHeadSize / 8][4] = {};
  Softmax softmaxes[2];  // `total` covers this lane's columns only

  template <class Queries, class Keys>
  __device__ __forceinline__ void score(Queries& queries, int first_query, Keys& keys, int first_key) {
    const int lane = lane_index();
#pragma unroll
    for (auto& four : scores) four[0] = four[1] = four[2] = four[3] = 0;
#pragma unroll
    for (int chunk = 0; chunk < kHeadSize / 8; chunk += 2) {
      uint32_t q[4], k[4];
      load_matrices(q, queries.at(first_query + lane % 16, chunk + lane / 16));
#pragma unroll
      for (int n = 0; n < kKeys / 8; n += 2) {
        load_matrices(k, keys.at(first_key + n * 8 + lane / 16 * 8 + lane % 8, chunk + lane / 8 % 2));
        mma(scores[n], q, k[0], k[1]);
        mma(scores[n + 1], q, k[2], k[3]);
      }
    }
  }

  // `seen` has the keys of the lane's two queries, counted from the warp's first.
  __device__ __forceinline__ void mask(const KeyRange (&seen)[2]) {
#pragma unroll
    for (int n = 0; n < kKeys / 8; n++) {
#pragma unroll
      for (int i = 0; i < 4; i++) {
        if (!seen[i / 2].has(n * 8 + lane_index() % 4 * 2 + i % 2)) scores[n][i] = -INFINITY;
      }
    }
  }

  // Turns the scores into weights.
  __device__ __forceinline__ void exponentiate(float scale) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      float highest = -INFINITY;
#pragma unroll
      for (const auto& four : scores) highest = fmaxf(highest, fmaxf(four[2 * half], four[2 * half + 1]));
      highest = fmaxf(warp_max<4>(highest) * scale, softmaxes[half].highest);
      const float shrink = exp2f(softmaxes[half].highest - highest);
      float total = softmaxes[half].total * shrink;
#pragma unroll
      for (auto& four : scores) {
        total += four[2 * half] = exp2f(fmaf(four[2 * half], scale, -highest));
        total += four[2 * half + 1] = exp2f(fmaf(four[2 * half + 1], scale, -highest));
      }
      softmaxes[half] = {highest, total};
      if (__all_sync(kAllLanes, shrink == 1)) continue;
#pragma unroll
      for (auto& four : sums) four[2 * half] *= shrink, four[2 * half + 1] *= shrink;
    }
  }

  template <class Values>
  __device__ __forceinline__ void accumulate(Values& values, int first_key) {
    const int lane = lane_index();
#pragma unroll
    for (int n = 0; n < kKeys / 8; n += 2) {
      uint32_t weights[4], v[4];
      as_operand(weights, scores[n], scores[n + 1]);
#pragma unroll
      for (int chunk = 0; chunk < kHeadSize / 8; chunk += 2) {
        load_matrices_transposed(v, values.at(first_key + n * 8 + lane % 16, chunk + lane / 16));
        mma(sums[chunk], weights, v[0], v[1]);
        mma(sums[chunk + 1], weights, v[2], v[3]);
      }
    }
  }

  template <class Results>
  __device__ __forceinline__ void store(Results& results) const {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const int row = warp_index() * 16 + half * 8 + lane_index() / 4, column = lane_index() % 4 * 2;
      const float total = warp_sum<4>(softmaxes[half].total);
      if (column == 0) results.softmaxes[row] = {softmaxes[half].highest, total};
#pragma unroll
      for (int chunk = 0; chunk < kHeadSize / 8; chunk++) {
        *reinterpret_cast<float2*>(&results.sums[row][chunk * 8 + column]) = {sums[chunk][2 * half],
                                                                              sums[chunk][2 * half + 1]};
      }
    }
  }
};

template <int kHeadSize, int kQueryWarps>
__global__ void __launch_bounds__(kThreads, 2) attend(const __grid_constant__ Launch launch) {
  constexpr int kTileQueries = kQueryWarps * 16, kKeyWarps = kWarps / kQueryWarps, kWarpKeys = kPageTokens / kKeyWarps;
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<SharedMemory<kHeadSize, kQueryWarps>*>(memory);
  auto& tiles = shared.tiles;
  const NinferAttention& op = launch.op;
  let_next_kernel_start();

  // Later tiles see more keys, so they start first.
  const int item = (gridDim.x - 1 - blockIdx.x) / op.kv_heads, kv_head = blockIdx.x % op.kv_heads;
  const SequenceWork work = launch.division.find(op, [&](const NinferSequence&, int end) { return item < end; });
  const NinferSequence& sequence = work.sequence;
  if (sequence.rows == 0) return wait_for_inputs();

  const int group = launch.division.group, first_query = (item - work.first_item) / work.splits * kTileQueries;
  const int queries = min(sequence.rows * group - first_query, kTileQueries);
  const auto token_of = [&](int query) { return (first_query + query) / group; };
  const auto head_of = [&](int query) { return kv_head * group + (first_query + query) % group; };
  const KeyRange seen_by_some = seen_keys(op, sequence, token_of(0), token_of(queries - 1));
  const KeyRange seen_by_all = seen_keys(op, sequence, token_of(queries - 1), token_of(0));
  const int first_page = seen_by_some.first_page() + (item - work.first_item) % work.splits * work.span;
  const int end_page = min(first_page + work.span, seen_by_some.end_page());

  const auto find_page = [&](int page) { return page_keys(op, sequence.slot, min(page, end_page - 1), kv_head); };
  const auto fetch = [&](auto& tile, const NinferBf16* keys, int page, int first_row) {
    if (page < end_page)
      tile.fetch(seen_by_some.from(page * kPageTokens), [&](int row) { return keys + (first_row + row) * kHeadSize; });
    commit_copies();
  };
  const NinferBf16* next_page = find_page(first_page);
  wait_for_inputs();
  tiles.queries.fetch({0, queries - 1}, [&](int query) {
    return launch.queries +
           (int64_t(sequence.first_row + token_of(query)) * op.query_heads + head_of(query)) * kHeadSize;
  });
  fetch(tiles.keys, next_page, first_page, 0);
  fetch(tiles.values, next_page, first_page, kPageTokens);

  const int warp_query = warp_index() % kQueryWarps * 16, warp_key = warp_index() / kQueryWarps * kWarpKeys;
  WarpAttention<kHeadSize, kWarpKeys> warp;
  for (int page = first_page; page < end_page; page++) {
    next_page = find_page(page + 1);
    wait_for_copies<1>();
    __syncthreads();
    warp.score(tiles.queries, warp_query, tiles.keys, warp_key);
    __syncthreads();
    fetch(tiles.keys, next_page, page + 1, 0);

    const int first_key = page * kPageTokens + warp_key;
    if (!seen_by_all.has(first_key) || !seen_by_all.has(first_key + kWarpKeys - 1)) {
      const int upper = token_of(warp_query + lane_index() / 4), lower = token_of(warp_query + lane_index() / 4 + 8);
      warp.mask({seen_keys(op, sequence, upper, upper).from(first_key),
                 seen_keys(op, sequence, lower, lower).from(first_key)});
    }
    warp.exponentiate(op.scale * float(M_LOG2E));

    wait_for_copies<1>();
    __syncthreads();
    warp.accumulate(tiles.values, warp_key);
    __syncthreads();
    fetch(tiles.values, next_page, page + 1, kPageTokens);
  }
  wait_for_copies<0>();
  __syncthreads();
  warp.store(shared.results);
  __syncthreads();

  const int column = threadIdx.x % (kHeadSize / 4) * 4;
#pragma unroll 4
  for (int query = threadIdx.x / (kHeadSize / 4); query < queries; query += kThreads / (kHeadSize / 4)) {
    Partial partial;
#pragma unroll
    for (int i = 0; i < kKeyWarps; i++) {
      const int row = i * kTileQueries + query;
      partial.merge(shared.results.softmaxes[row], &shared.results.sums[row][column]);
    }
    if (work.splits == 1) {
      partial.finish(op, sequence.first_row + token_of(query), head_of(query), column);
    } else {
      const int64_t index = launch.split_index(item, kv_head, query);
      if (column == 0) launch.split_softmaxes[index] = partial.softmax;
      store_floats(launch.split_sums + index * kHeadSize + column, partial.sums);
    }
  }
}

// A block for each head of each row. Teams of head_size / 4 threads share out the splits.
__global__ void __launch_bounds__(kMergeThreads) merge_splits(const __grid_constant__ Launch launch) {
  __shared__ Softmax softmaxes[kMergeThreads];
  __shared__ float4 sums[kMergeThreads];
  const NinferAttention& op = launch.op;
  const WorkDivision& division = launch.division;
  let_next_kernel_start();
  const int row = blockIdx.x, head = blockIdx.y;
  const SequenceWork work =
      division.find(op, [&](const NinferSequence& sequence, int) { return row < sequence.first_row + sequence.rows; });
  wait_for_inputs();
  if (work.splits <= 1) return;

  const int query = (row - work.sequence.first_row) * division.group + head % division.group;
  const int first_item = work.first_item + query / division.tile_queries * work.splits;
  const int team_size = op.head_size / 4, column = threadIdx.x % team_size * 4;
  Partial partial;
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

template <int kHeadSize, int kQueryWarps>
Task plan_tiles(Gpu& gpu, const NinferAttention& op) {
  constexpr int kTileQueries = kQueryWarps * 16, kSharedBytes = sizeof(SharedMemory<kHeadSize, kQueryWarps>);
  static_assert(kSharedBytes <= kPortableSharedBytes);
  const auto append = plan_append(gpu, op);
  const Kernel kernel(gpu, attend<kHeadSize, kQueryWarps>, kThreads, kSharedBytes);
  const Kernel merge(gpu, merge_splits, kMergeThreads);

  const NinferBatch& batch = op.batch;
  const int group = op.query_heads / op.kv_heads;
  const int tiles = batch.width ? batch.sequence_count * ceil_div(batch.width * group, kTileQueries)
                                : ceil_div(batch.row_count * group, kTileQueries) + batch.sequence_count - 1;
  // Splits fill the chip once. Decoding splits even a full chip, because one lane may be far longer than the rest.
  const int room = kernel.resident_blocks() / op.kv_heads;
  const int budget = batch.width || 2 * tiles <= room ? std::max(room - tiles, tiles) : 0;
  const int items = tiles + budget;

  ScratchLayout layout;
  const int64_t split_queries = budget ? int64_t(items) * op.kv_heads * kTileQueries : 0;
  const auto queries = layout.take<NinferBf16>(int64_t(batch.row_count) * op.query_heads * kHeadSize);
  const auto softmaxes = layout.take<Softmax>(split_queries);
  const auto sums = layout.take<float>(split_queries * kHeadSize);
  return {layout.bytes(), [=](void* scratch) {
            const Launch launch{
                op, {group, kTileQueries, budget}, queries.in(scratch), softmaxes.in(scratch), sums.in(scratch)};
            append(queries.in(scratch));
            kernel(items * op.kv_heads, launch);
            if (budget) merge(dim3(op.batch.row_count, op.query_heads), launch);
          }};
}

template <int kHeadSize>
Task plan_head_size(Gpu& gpu, const NinferAttention& op) {
  const int queries = (op.batch.width ? op.batch.width : op.batch.row_count) * (op.query_heads / op.kv_heads);
  if (queries <= 16) return plan_tiles<kHeadSize, 1>(gpu, op);
  if (queries <= 32) return plan_tiles<kHeadSize, 2>(gpu, op);
  return plan_tiles<kHeadSize, 4>(gpu, op);
}

}  // namespace

Task plan(Gpu& gpu, const NinferAttention& op) {
  if (op.query_heads == 0) return {0, [append = plan_append(gpu, op)](void*) { append(nullptr); }};
  if (op.head_size == 256) return plan_head_size<256>(gpu, op);
  return op.head_size == 128 ? plan_head_size<128>(gpu, op) : plan_head_size<64>(gpu, op);
}

}  // namespace ninfer::cuda
