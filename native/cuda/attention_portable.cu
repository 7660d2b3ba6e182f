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

// Where the blocks are that make up a sparse item's pages.
class Selection {
 public:
  // By the whole block. The incomplete block follows the selected ones, and stands in for any after it.
  __device__ __forceinline__ void find(const Attention& op, const ItemPlace& place) {
    const int64_t row = place.sequence.first_row;
    const int position = op.batch.rows[row].position, selected = min(complete_blocks(position), op.budget);
    const int32_t* pages = op.batch.page_tables + int64_t(place.sequence.slot) * op.batch.page_table_stride;
    for (int i = place.first_page * kPageBlocks + threadIdx.x; i < place.end_page * kPageBlocks; i += kFetchThreads) {
      const int block = i < selected ? op.selected[row * op.budget + i] : position / NINFER_BLOCK_TOKENS;
      blocks_[i] = pages[block / kPageBlocks] * kPageBlocks + block % kPageBlocks;
    }
    __syncthreads();
  }

  // `offset` leads from a page's start to the head's keys, or its values.
  __device__ TokenPlace place_of(const Attention& op, int offset, uint32_t key) const {
    const uint32_t block = blocks_[key / NINFER_BLOCK_TOKENS];
    return {static_cast<const uint8_t*>(op.pages) + block / kPageBlocks * op.page_bytes + offset,
            int(block % kPageBlocks * NINFER_BLOCK_TOKENS + key % NINFER_BLOCK_TOKENS)};
  }

 private:
  static constexpr int kPageBlocks = kPageTokens / NINFER_BLOCK_TOKENS;

  uint32_t blocks_[NINFER_MOST_SELECTED + kPageBlocks];
};

// One tile at a time on its way into shared memory. Nobody may read the tile between the two calls.
template <int kHeadSize>
class TileFetch {
 public:
  __device__ __forceinline__ void start(int format, PageTile<kHeadSize>& tile, const uint8_t* block, KeyRange present) {
    if (format == NINFER_KV_BF16) return tile.fetch(block, present);
    share_.load(format, block);
  }

  template <class PlaceOf>
  __device__ __forceinline__ void gather(int format, PageTile<kHeadSize>& tile, PlaceOf place_of, KeyRange present) {
    if (format != NINFER_KV_BF16) return share_.gather(format, place_of);
    const auto address_of = [&](int row) {
      const TokenPlace place = place_of(row);
      return reinterpret_cast<const uint4*>(place.block) + place.token * tile.kChunks;
    };
    tile.gather(address_of, present);
  }

  __device__ __forceinline__ void finish(int format, PageTile<kHeadSize>& tile, KeyRange present) const {
    if (format != NINFER_KV_BF16) share_.template store<kHeadSize == 256>(format, tile, present);
    wait_for_copies<0>();
    __syncthreads();
  }

 private:
  QuantizedShare<kHeadSize> share_;
};

template <int kGroups, class Queries, class Keys>
__device__ __forceinline__ void score(float (&scores)[kGroups][4], Queries& queries, int first_query, Keys& keys,
                                      int first_key) {
  constexpr int kScoreUnroll = Keys::kChunks > 16 ? 4 : Keys::kChunks / 2;
  const int lane = lane_index();
#pragma unroll
  for (auto& four : scores) four[0] = four[1] = four[2] = four[3] = 0;
  // With more than 128 columns in sight, ptxas loads further ahead than it has registers for.
#pragma unroll kScoreUnroll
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

template <int kHeadSize, int kQueryWarps, bool kSparse>
__global__ void __launch_bounds__(kFetchThreads, 2) attend(const __grid_constant__ AttentionLaunch launch) {
  constexpr int kKeyWarps = kWarps / kQueryWarps, kWarpKeys = kPageTokens / kKeyWarps;
  extern __shared__ __align__(128) uint8_t memory[];
  auto& shared = *reinterpret_cast<SharedMemory<kHeadSize, kQueryWarps>*>(memory);
  auto& tiles = shared.tiles;
  const NinferAttention& op = launch.op;
  let_next_kernel_start();
  __shared__ ItemPlace place;
  if (warp_index() == 0) place.find<kSparse>(launch);
  __syncthreads();
  const Item item(launch, place);
  if (item.queries() == 0 && blockIdx.x) return;  // which makes room for the next kernels
  if (!kSparse) item.prefetch_page(item.first_page());
  wait_for_inputs();
  if (item.queries() == 0) return;

  const int warp_query = warp_index() % kQueryWarps * 16, warp_key = warp_index() / kQueryWarps * kWarpKeys;
  WarpAttention<kHeadSize, kWarpKeys> warp;
  TileFetch<kHeadSize> fetch;
  __shared__ std::conditional_t<kSparse, Selection, char> selection;
  if constexpr (kSparse) selection.find(launch.op, place);
  const auto start = [&](int format, PageTile<kHeadSize>& tile, int offset, int page) {
    if constexpr (kSparse) {
      offset += place.kv_head * launch.op.head_bytes;
      const auto place_of = [&](int row) { return selection.place_of(launch.op, offset, page * kPageTokens + row); };
      fetch.gather(format, tile, place_of, item.present(page));
    } else {
      fetch.start(format, tile, item.keys(page) + offset, item.present(page));
    }
  };
  const auto start_keys = [&](int page) {
    if (page < item.end_page()) start(op.key_format, tiles.keys, 0, page);
  };
  if (item.has_pages()) tiles.queries.fetch(item.query_rows(0), {0, item.queries() - 1});
  start_keys(item.first_page());
  for (int page = item.first_page(); page < item.end_page(); page++) {
    // Codes wait in registers for only a moment. BF16 has enough in flight, and more would be evicted before its use.
    if (!kSparse && op.key_format != NINFER_KV_BF16) item.prefetch_page(page + 1);
    fetch.finish(op.key_format, tiles.keys, item.present(page));
    start(op.value_format, tiles.values, launch.op.key_bytes, page);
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
  item.write_merged<kQueryWarps>(shared.results);
}

template <int kHeadSize, int kQueryWarps, bool kSparse = false>
AttentionKernel with_warps(Gpu& gpu) {
  constexpr int kSharedBytes = sizeof(SharedMemory<kHeadSize, kQueryWarps>);
  static_assert(kSharedBytes + sizeof(ItemPlace) + kSparse * sizeof(Selection) <= kPortableSharedBytes);
  return {Kernel(gpu, attend<kHeadSize, kQueryWarps, kSparse>, kFetchThreads, kSharedBytes), kQueryWarps * 16};
}

}  // namespace

AttentionKernel sparse_attention(Gpu& gpu, int head_size) {
  return with_head_size(head_size, [&](auto size) { return with_warps<size(), 1, true>(gpu); });
}

AttentionKernel portable_attention(Gpu& gpu, int head_size, int queries) {
  return with_head_size(head_size, [&](auto size) {
    return queries <= 16   ? with_warps<size(), 1>(gpu)
           : queries <= 32 ? with_warps<size(), 2>(gpu)
                           : with_warps<size(), 4>(gpu);
  });
}

}  // namespace ninfer::cuda
