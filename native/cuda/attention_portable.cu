// Flash attention over pages with mma.sync, within 99 KB of shared memory.
//
// Bound:   memory when decoding, where each key and value is read once for all its query heads; else the tensor cores.
// Mapping: a block takes one item, a page at a time. Its four warps have 16 queries each; when the tile has fewer, they
//          share out the page's keys instead. The values arrive while the keys are multiplied, and the other way round.
#include "attention_item.cuh"

namespace ninfer::cuda {
namespace {

constexpr int kWarps = kFetchThreads / kWarp;

template <int kHeadSize, int kQueryWarps>
union SharedMemory {
  struct {
    PageTile<kHeadSize> keys, values;
    SwizzledTile<kHeadSize, kQueryWarps * 16> queries;
  } tiles;
  WarpResults<kHeadSize, kWarps> results;
};

// One tile at a time on its way into shared memory. Nobody may read the tile between the two calls.
template <int kHeadSize>
class TileFetch {
 public:
  __device__ __forceinline__ void start(int format, PageTile<kHeadSize>& tile, const uint8_t* block, KeyRange present) {
    if (format == NINFER_KV_BF16) return tile.fetch(block, present);
    share_.load(format, block);
  }

  __device__ __forceinline__ void finish(int format, PageTile<kHeadSize>& tile, KeyRange present) const {
    if (format != NINFER_KV_BF16) share_.store(format, tile, present);
    wait_for_copies<0>();
    __syncthreads();
  }

 private:
  QuantizedShare<kHeadSize> share_;
};

template <int kGroups, class Queries, class Keys>
__device__ __forceinline__ void score(float (&scores)[kGroups][4], Queries& queries, int first_query, Keys& keys,
                                      int first_key) {
  const int lane = lane_index();
#pragma unroll
  for (auto& four : scores) four[0] = four[1] = four[2] = four[3] = 0;
#pragma unroll
  for (int chunk = 0; chunk < Keys::kChunks; chunk += 2) {
    uint32_t q[4], k[4];
    load_matrices(q, queries.at(first_query + lane % 16, chunk + lane / 16));
#pragma unroll
    for (int n = 0; n < kGroups; n += 2) {
      load_matrices(k, keys.at(first_key + n * 8 + lane / 16 * 8 + lane % 8, chunk + lane / 8 % 2));
      mma(scores[n], q, k[0], k[1]);
      mma(scores[n + 1], q, k[2], k[3]);
    }
  }
}

template <int kChunks, int kSteps, class Values>
__device__ __forceinline__ void accumulate(float (&sums)[kChunks][4], const uint32_t (&weights)[kSteps][4],
                                           Values& values, int first_key) {
  const int lane = lane_index();
#pragma unroll
  for (int k = 0; k < kSteps; k++) {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; chunk += 2) {
      uint32_t v[4];
      load_matrices_transposed(v, values.at(first_key + k * 16 + lane % 16, chunk + lane / 16));
      mma(sums[chunk], weights[k], v[0], v[1]);
      mma(sums[chunk + 1], weights[k], v[2], v[3]);
    }
  }
}

template <int kHeadSize, int kQueryWarps>
__global__ void __launch_bounds__(kFetchThreads, 2) attend(const __grid_constant__ AttentionLaunch launch) {
  constexpr int kKeyWarps = kWarps / kQueryWarps, kWarpKeys = kPageTokens / kKeyWarps;
  extern __shared__ __align__(128) uint8_t memory[];
  auto& shared = *reinterpret_cast<SharedMemory<kHeadSize, kQueryWarps>*>(memory);
  auto& tiles = shared.tiles;
  const NinferAttention& op = launch.op;
  let_next_kernel_start();
  __shared__ ItemPlace place;
  if (warp_index() == 0) place.find(launch);
  __syncthreads();
  const Item item(launch, place);
  const auto prefetch_page = [&](int page) {
    if (!item.prefetches(page)) return;
    const uint8_t* keys = item.keys(page);
    for (int at = threadIdx.x * 128; at < launch.op.head_bytes; at += kFetchThreads * 128) prefetch(keys + at);
  };
  prefetch_page(item.first_page());
  wait_for_inputs();
  if (item.queries() == 0) return;

  const int warp_query = warp_index() % kQueryWarps * 16, warp_key = warp_index() / kQueryWarps * kWarpKeys;
  WarpAttention<kHeadSize, kWarpKeys> warp;
  TileFetch<kHeadSize> fetch;
  const auto start_keys = [&](int page) {
    if (page < item.end_page()) fetch.start(op.key_format, tiles.keys, item.keys(page), item.present(page));
  };
  if (item.has_pages()) tiles.queries.fetch(item.query_rows(0), {0, item.queries() - 1});
  start_keys(item.first_page());
  for (int page = item.first_page(); page < item.end_page(); page++) {
    prefetch_page(page + 1);
    fetch.finish(op.key_format, tiles.keys, item.present(page));
    fetch.start(op.value_format, tiles.values, item.values(page), item.present(page));
    uint32_t weights[kWarpKeys / 16][4];
    score(warp.scores, tiles.queries, warp_query, tiles.keys, warp_key);
    warp.weigh(weights, item, op, warp_query, page * kPageTokens + warp_key);

    fetch.finish(op.value_format, tiles.values, item.present(page));
    start_keys(page + 1);
    accumulate(warp.sums, weights, tiles.values, warp_key);
  }
  __syncthreads();
  warp.store(shared.results);
  __syncthreads();

#pragma unroll 2
  for (int query = warp_index(); query < item.queries(); query += kWarps) {
    Partial<kHeadSize / kWarp> partial;
#pragma unroll
    for (int i = 0; i < kKeyWarps; i++) {
      const int row = i * kQueryWarps * 16 + query;
      partial.merge(shared.results.softmaxes[row], &shared.results.sums[row][lane_index() * kHeadSize / kWarp]);
    }
    item.write(query, partial);
  }
}

template <int kHeadSize, int kQueryWarps>
AttentionKernel with_warps(Gpu& gpu) {
  constexpr int kSharedBytes = sizeof(SharedMemory<kHeadSize, kQueryWarps>);
  static_assert(kSharedBytes + sizeof(ItemPlace) <= kPortableSharedBytes);
  return {Kernel(gpu, attend<kHeadSize, kQueryWarps>, kFetchThreads, kSharedBytes), kQueryWarps * 16};
}

}  // namespace

AttentionKernel portable_attention(Gpu& gpu, int head_size, int queries) {
  return with_head_size(head_size, [&](auto size) {
    return queries <= 16   ? with_warps<size(), 1>(gpu)
           : queries <= 32 ? with_warps<size(), 2>(gpu)
                           : with_warps<size(), 4>(gpu);
  });
}

}  // namespace ninfer::cuda
