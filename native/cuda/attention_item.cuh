// What a block of any attention kernel does apart from its matrix products: it finds its item, keeps the running
// softmax, and writes the results. Scores are in powers of two.
#pragma once

#include "attention_tiles.cuh"

namespace ninfer::cuda {

constexpr int kPageTokens = NINFER_PAGE_TOKENS;
constexpr float kLowestScore = -1e30f;  // not infinite, so that differences stay numbers

// A softmax in progress: the highest score, and the sum of 2^(score - highest).
struct alignas(8) Softmax {
  float highest = kLowestScore;
  float total = 0;
};

// Some columns of one query's result, over some of the keys.
template <int kColumns>
struct Partial {
  Softmax softmax;
  float sums[kColumns] = {};

  __device__ void merge(Softmax other, const float* other_sums) {
    float theirs[kColumns];
    load_floats(theirs, other_sums);
    const float highest = fmaxf(softmax.highest, other.highest);
    const float own_weight = power_of_two(softmax.highest - highest);
    const float other_weight = power_of_two(other.highest - highest);
    softmax = {highest, softmax.total * own_weight + other.total * other_weight};
#pragma unroll
    for (int i = 0; i < kColumns; i++) sums[i] = sums[i] * own_weight + theirs[i] * other_weight;
  }

  __device__ void finish(const NinferAttention& op, int64_t row, int head, int column) {
    const float factor = __fdividef(missing_factor(op.value_format), softmax.total);
#pragma unroll
    for (float& sum : sums) sum *= factor;
    if (op.gated) {
      const auto gates =
          load_packed<kColumns>(op.projected + row * op.projected_stride + gate_column(op, head) + column);
#pragma unroll
      for (int i = 0; i < kColumns; i++) sums[i] *= sigmoid(gates[i]);
    }
    store_narrowed(op.out + (row * op.query_heads + head) * op.head_size + column, sums);
  }
};

struct AttentionLaunch {
  Attention op;
  WorkDivision division;
  const NinferBf16* queries;
  Softmax* split_softmaxes;  // [items, kv_heads, tile queries]
  float* split_sums;         // the same, by head_size

  __device__ int64_t split_index(int item, int kv_head, int query) const {
    return (int64_t(item) * op.kv_heads + kv_head) * division.tile_queries + query;
  }
};

struct AttentionKernel {
  Kernel<AttentionLaunch> kernel;
  int tile_queries;
};

// `queries` is the most that one sequence can have for one KV head.
AttentionKernel portable_attention(Gpu& gpu, int head_size, int queries);
AttentionKernel attention_to_codes(Gpu& gpu, int head_size);  // for up to 16, over quantized pages
AttentionKernel sparse_attention(Gpu& gpu, int head_size);
AttentionKernel warpgroup_attention(Gpu& gpu, int head_size);

// A block's tile of queries and span of pages. It is kept in shared memory, since the main loops need every register.
struct ItemPlace {
  NinferSequence sequence;
  int index, kv_head, splits;
  int first_query, queries;
  int first_page, end_page;
  KeyRange seen_by_some, seen_by_all;

  __device__ int token_of(int query, int group) const { return (first_query + query) / group; }

  // By the first warp; the others see it after a barrier.
  template <bool kSparse = false>
  __device__ __forceinline__ void find(const AttentionLaunch& launch) {
    const NinferAttention& op = launch.op;
    const WorkDivision& division = launch.division;
    // The blocks with most to do start first: in a prefill the later tiles, and in decoding those that are not spare.
    const int item = (op.batch.width ? blockIdx.x : gridDim.x - 1 - blockIdx.x) / op.kv_heads;
    const SequenceWork work = kSparse ? division.of_row(op, item / division.row_splits)
                                      : division.find(op, [&](const NinferSequence&, int end) { return item < end; });
    ItemPlace place{work.sequence, item, int(blockIdx.x % op.kv_heads), work.splits};
    if (work.sequence.rows) {
      place.first_query = (item - work.first_item) / work.splits * division.tile_queries;
      place.queries = min(work.sequence.rows * division.group - place.first_query, division.tile_queries);
      const int first = place.token_of(0, division.group), last = place.token_of(place.queries - 1, division.group);
      place.seen_by_some = seen_keys(op, work.sequence, first, last);
      place.seen_by_all = seen_keys(op, work.sequence, last, first);
      place.first_page = place.seen_by_some.first_page() + (item - work.first_item) % work.splits * work.span;
      place.end_page = min(place.first_page + work.span, place.seen_by_some.end_page());
    }
    if (lane_index() == 0) *this = place;
  }
};

// The warps' results, where any thread can read whole rows of them.
template <int kHeadSize, int kWarps>
struct WarpResults {
  float sums[kWarps * 16][kHeadSize + 8];
  Softmax softmaxes[kWarps * 16];
};

class Item {
 public:
  __device__ Item(const AttentionLaunch& launch, const ItemPlace& place)
      : launch_(launch), op_(launch.op), place_(place) {}

  // None if the block has no work.
  __device__ int queries() const { return place_.queries; }
  __device__ int first_page() const { return place_.first_page; }
  __device__ int end_page() const { return place_.end_page; }
  // An early tile of a prefill may not see as far as its span.
  __device__ bool has_pages() const { return first_page() < end_page(); }

  __device__ const NinferBf16* query_rows(int first) const {
    return launch_.queries + query_offset(op_, place_.kv_head, place_.sequence.first_row, place_.first_query + first);
  }

  __device__ const uint8_t* keys(int page) const { return page_keys(op_, place_.sequence.slot, page, place_.kv_head); }
  __device__ KeyRange present(int page) const { return place_.seen_by_some.from(page * kPageTokens); }

  // The tiles of a long prefill need none of this, because they read the same pages together.
  __device__ bool prefetches(int page) const { return page < end_page() && launch_.division.budget; }

  // By kFetchThreads threads, into L2.
  __device__ void prefetch_page(int page) const {
    if (!prefetches(page)) return;
    const uint8_t* start = keys(page);
    for (int at = threadIdx.x * 128; at < launch_.op.head_bytes; at += kFetchThreads * 128) prefetch(start + at);
  }

  __device__ bool all_see(int first_key, int count) const {
    return place_.seen_by_all.has(first_key) && place_.seen_by_all.has(first_key + count - 1);
  }

  __device__ KeyRange seen_by(int query) const {
    return seen_keys(op_, place_.sequence, token_of(query), token_of(query));
  }

  // By a warp, with a query's result over the whole span.
  template <int kColumns>
  __device__ __forceinline__ void write(int query, Partial<kColumns>& partial) const {
    const int column = lane_index() * kColumns;
    if (spreads_values(op_)) bring_back(partial.sums);
    if (place_.splits == 1) {
      const int head = place_.kv_head * group() + (place_.first_query + query) % group();
      partial.finish(op_, place_.sequence.first_row + token_of(query), head, column);
    } else {
      const int64_t index = launch_.split_index(place_.index, place_.kv_head, query);
      if (column == 0) launch_.split_softmaxes[index] = partial.softmax;
      store_floats(launch_.split_sums + index * op_.head_size + column, partial.sums);
    }
  }

  // By a block whose warps go through the queries first, and then through the keys.
  template <int kQueryWarps, int kHeadSize, int kWarps>
  __device__ __forceinline__ void write_merged(const WarpResults<kHeadSize, kWarps>& results) const {
#pragma unroll 2
    for (int query = warp_index(); query < queries(); query += kWarps) {
      Partial<kHeadSize / kWarp> partial;
#pragma unroll
      for (int i = 0; i < kWarps / kQueryWarps; i++) {
        const int row = i * kQueryWarps * 16 + query;
        partial.merge(results.softmaxes[row], &results.sums[row][lane_index() * kHeadSize / kWarp]);
      }
      write(query, partial);
    }
  }

 private:
  __device__ int group() const { return launch_.division.group; }
  __device__ int token_of(int query) const { return place_.token_of(query, group()); }

  const AttentionLaunch& launch_;
  const Attention& op_;
  const ItemPlace& place_;
};

// One warp's 16 queries against its kKeys keys of each page. A lane has queries g and g + 8.
template <int kHeadSize, int kKeys>
struct WarpAttention {
  float scores[kKeys / 8][4];
  float sums[kHeadSize / 8][4];
  Softmax softmaxes[2];  // `total` covers this lane's columns only

  // An initialiser would become a loop, whose index would put the sums in local memory.
  __device__ __forceinline__ WarpAttention() {
#pragma unroll
    for (auto& four : sums) four[0] = four[1] = four[2] = four[3] = 0;
  }

  // Turns the scores into weights, as the A operands of the product with the values.
  __device__ __forceinline__ void weigh(uint32_t (&weights)[kKeys / 16][4], const Item& item, const NinferAttention& op,
                                        int first_query, int first_key) {
    if (!item.all_see(first_key, kKeys)) {
      const int upper = first_query + lane_index() / 4;
      mask({item.seen_by(upper).from(first_key), item.seen_by(upper + 8).from(first_key)});
    }
    weigh(weights, op.scale * float(M_LOG2E) * missing_factor(op.key_format));
  }

  __device__ __forceinline__ void weigh(uint32_t (&weights)[kKeys / 16][4], float scale) {
    exponentiate(scale);
#pragma unroll
    for (int k = 0; k < kKeys / 16; k++) as_operand(weights[k], scores[2 * k], scores[2 * k + 1]);
  }

  template <class Results>
  __device__ __forceinline__ void store_softmaxes(Results& results) const {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const Softmax whole{softmaxes[half].highest, warp_sum<4>(softmaxes[half].total)};
      if (lane_index() % 4 == 0) results.softmaxes[warp_index() * 16 + half * 8 + lane_index() / 4] = whole;
    }
  }

  template <class Results>
  __device__ __forceinline__ void store(Results& results) const {
    store_softmaxes(results);
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const int row = warp_index() * 16 + half * 8 + lane_index() / 4, column = lane_index() % 4 * 2;
#pragma unroll
      for (int chunk = 0; chunk < kHeadSize / 8; chunk++) {
        store_floats<2>(&results.sums[row][chunk * 8 + column], {sums[chunk][2 * half], sums[chunk][2 * half + 1]});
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

 private:
  __device__ __forceinline__ void exponentiate(float scale) {
    float shrinks[2];
#pragma unroll
    for (int half = 0; half < 2; half++) {
      float highest = -INFINITY;
#pragma unroll
      for (const auto& four : scores) highest = fmaxf(highest, fmaxf(four[2 * half], four[2 * half + 1]));
      highest = fmaxf(warp_max<4>(highest) * scale, softmaxes[half].highest);
      shrinks[half] = power_of_two(softmaxes[half].highest - highest);
      float total = softmaxes[half].total * shrinks[half];
#pragma unroll
      for (int n = 0; n < kKeys / 8; n++) {
        float (&four)[4] = scores[n];
        total += four[2 * half] = power_of_two(fmaf(four[2 * half], scale, -highest));
        total += four[2 * half + 1] = power_of_two(fmaf(four[2 * half + 1], scale, -highest));
      }
      softmaxes[half] = {highest, total};
    }
    if (__all_sync(kAllLanes, shrinks[0] == 1 && shrinks[1] == 1)) return;
#pragma unroll
    for (auto& four : sums) four[0] *= shrinks[0], four[1] *= shrinks[0], four[2] *= shrinks[1], four[3] *= shrinks[1];
  }
};

}  // namespace ninfer::cuda
