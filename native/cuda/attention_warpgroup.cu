// Flash attention over pages with Hopper's warpgroup MMAs.
//
// Bound:    the tensor cores in a prefill, and memory when decoding.
// Mapping:  a block takes one item. Two warpgroups have 64 queries each. A third fills a ring of tiles with keys and
//           values in turn, decoding them if they are quantized, and one thread of a fourth calls those in for it.
// Ordering: a turn on the tensor cores is one page's product with the values and the next page's with the keys. The two
//           warpgroups take turns, so that one's softmax hides behind the other's products.
#include "attention_item.cuh"
#include "warpgroup.cuh"

namespace ninfer::cuda {
namespace {

constexpr int kTeamQueries = 64;
constexpr int kTeams = 2;
constexpr int kTeamWarps = kFetchThreads / kWarp;
constexpr int kThreads = (kTeams + 2) * kFetchThreads;
constexpr int kStages = 4;

// Where quantized keys, or values, arrive before they are decoded.
template <int kHeadSize>
using Landing = uint8_t[kv_bytes(NINFER_KV_INT8, kHeadSize)];

template <int kHeadSize>
struct SharedMemory {
  SwizzledTile<kHeadSize, kTeamQueries> queries[kTeams];
  union {
    struct {
      PageTile<kHeadSize> tiles[kStages];
      Landing<kHeadSize> landings[2];
    } pages;
    WarpResults<kHeadSize, kTeams * kTeamWarps> results;
  };
  Barrier landed[2], landing_read[2];
  Barrier filled[kStages], emptied[kStages];
  Barrier turns[kTeams];
  Barrier ring_unused;
  ItemPlace place;

  __device__ void init_barriers(int busy_teams) {
    const int lane = lane_index();
    if (lane < kStages) filled[lane].init(kTeamWarps * kWarpArrivals), emptied[lane].init(busy_teams * kTeamWarps);
    if (lane < kTeams) turns[lane].init(kTeamWarps);
    if (lane < 2) landed[lane].init(1), landing_read[lane].init(kTeamWarps * kWarpArrivals);
    if (lane == 0) ring_unused.init(busy_teams * kTeamWarps * kWarpArrivals + kFetchThreads);
    fence_async_proxy();
  }
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// A place in the ring.
struct Stage {
  int index = 0;
  int lap = 0;

  __device__ Stage next() const { return index + 1 < kStages ? Stage{index + 1, lap} : Stage{0, lap ^ 1}; }
};

// Fills the ring. Even tiles are keys, and odd ones values.
template <int kHeadSize>
class Fetcher {
 public:
  __device__ Fetcher(const Attention& op, const Item& item, SharedMemory<kHeadSize>& shared)
      : op_(op), item_(item), shared_(shared), first_(2 * item.first_page()), end_(2 * item.end_page()) {}

  // By one thread.
  __device__ __forceinline__ void request_pages() const {
    prefetch_page(item_.first_page());
    wait_for_inputs();
    for (int tile = first_; quantized() && tile < end_; tile++) {
      const uint8_t* source = address_of(tile);
      const int bytes = tile % 2 ? op_.head_bytes - op_.key_bytes : op_.key_bytes;
      shared_.landing_read[tile % 2].wait(landing_lap(tile) ^ 1);
      shared_.landed[tile % 2].arrive_expecting(bytes);
      copy_bulk(shared_.pages.landings[tile % 2], source, bytes, shared_.landed[tile % 2], evict_normal_policy());
      if (tile % 2) prefetch_page(tile / 2 + 1);
    }
  }

  // By a warpgroup.
  __device__ __forceinline__ void fill_tiles() const {
    wait_for_inputs();
    if (first_ < end_) quantized() ? decode_tiles() : copy_tiles();
    shared_.ring_unused.arrive();  // the teams know this already, but compute-sanitizer wants it from every thread
  }

 private:
  __device__ __forceinline__ void decode_tiles() const {
    Stage stage;
    for (int tile = first_; tile < end_; tile++, stage = stage.next()) {
      const int format = tile % 2 ? op_.value_format : op_.key_format;
      const KeyRange present = item_.present(tile / 2);
      QuantizedShare<kHeadSize> share;
      shared_.landed[tile % 2].wait(landing_lap(tile));
      share.load(format, shared_.pages.landings[tile % 2]);
      fence_async_proxy();  // an arrival alone can overtake the loads, and so can the next copy
      shared_.landing_read[tile % 2].arrive_as_warp();
      share.store(format, empty_tile(stage), present);
      shared_.filled[stage.index].arrive_as_warp();
    }
  }

  // A tile is announced once the next is on its way.
  __device__ __forceinline__ void copy_tiles() const {
    Stage stage, previous;
    for (int tile = first_; tile < end_; tile++, previous = stage, stage = stage.next()) {
      const uint8_t* source = address_of(tile);
      empty_tile(stage).fetch(source, item_.present(tile / 2));
      wait_for_copies<1>();
      if (tile > first_) shared_.filled[previous.index].arrive_as_warp();
    }
    wait_for_copies<0>();
    shared_.filled[previous.index].arrive_as_warp();
  }

  __device__ PageTile<kHeadSize>& empty_tile(Stage stage) const {
    shared_.emptied[stage.index].wait(stage.lap ^ 1);
    return shared_.pages.tiles[stage.index];
  }

  __device__ bool quantized() const { return op_.key_format != NINFER_KV_BF16; }
  __device__ int landing_lap(int tile) const { return (tile - first_) / 2 % 2; }
  __device__ const uint8_t* address_of(int tile) const { return item_.keys(tile / 2) + tile % 2 * op_.key_bytes; }

  __device__ void prefetch_page(int page) const {
    if (item_.prefetches(page)) prefetch_bulk(item_.keys(page), op_.head_bytes);
  }

  const Attention& op_;
  const Item& item_;
  SharedMemory<kHeadSize>& shared_;
  int first_;
  int end_;
};

template <int kHeadSize>
class Team {
 public:
  __device__ Team(const NinferAttention& op, const Item& item, SharedMemory<kHeadSize>& shared, int team)
      : op_(op), item_(item), shared_(shared), team_(team), turn_parity_(team == 0) {}

  __device__ __forceinline__ void run() {
    wait_for_inputs();
    const int first_query = team_ * kTeamQueries;
    if (first_query >= item_.queries()) return;
    shared_.queries[team_].fetch(item_.query_rows(first_query), {0, item_.queries() - 1 - first_query});
    wait_for_copies<0>();
    fence_async_proxy();
    sync_threads<kFetchThreads>(1 + team_);
    if (item_.has_pages()) attend();

    shared_.ring_unused.arrive_as_warp();
    shared_.ring_unused.wait(0);
    warp_.store(shared_.results);
    __syncwarp();
#pragma unroll 4
    for (int query = warp_index() * 16; query < min(warp_index() * 16 + 16, item_.queries()); query++) {
      Partial<kHeadSize / kWarp> partial{shared_.results.softmaxes[query]};
      load_floats(partial.sums, &shared_.results.sums[query][lane_index() * kHeadSize / kWarp]);
      item_.write(query, partial);
    }
  }

 private:
  __device__ __forceinline__ void attend() {
    take_turn<false, true>();
    for (int page = item_.first_page();; page++) {
      warp_.weigh(weights_, item_, op_, warp_index() * 16, page * kPageTokens);
      if (page + 1 == item_.end_page()) break;
      take_turn<true, true>();
    }
    take_turn<true, false>();
  }

  template <bool kValues, bool kKeys>
  __device__ __forceinline__ void take_turn() {
    const Stage values = stage_, keys = kValues ? values.next() : values;
    const bool shares = item_.queries() > kTeamQueries;
    if (kValues) shared_.filled[values.index].wait(values.lap);
    if (kKeys) shared_.filled[keys.index].wait(keys.lap);
    fence_async_proxy();
    if (shares) shared_.turns[team_].wait(turn_parity_);
    if (kValues) warpgroup::pin(warp_.sums), warpgroup::pin(weights_);
    warpgroup::begin_batch();
    if (kValues) accumulate(shared_.pages.tiles[values.index]);
    if (kKeys) score(shared_.pages.tiles[keys.index]);
    warpgroup::commit_batch();
    shared_.turns[team_ ^ 1].arrive_if(shares && lane_index() == 0);
    warpgroup::wait_for_batches();
    if (kValues) warpgroup::pin(warp_.sums);
    if (kKeys) warpgroup::pin(warp_.scores);
    if (kValues) shared_.emptied[values.index].arrive_if(lane_index() == 0);
    if (kKeys) shared_.emptied[keys.index].arrive_if(lane_index() == 0);
    stage_ = keys.next(), turn_parity_ ^= 1;
  }

  __device__ __forceinline__ void score(const PageTile<kHeadSize>& tile) {
    const uint64_t queries = warpgroup::describe(&shared_.queries[team_]), keys = warpgroup::describe(&tile);
#pragma unroll
    for (int column = 0; column < kHeadSize; column += 16) {
      const int bytes = column / 64 * sizeof tile.blocks[0] + column % 64 * sizeof(NinferBf16);
      warpgroup::mma_shared(warp_.scores, warpgroup::advanced(queries, bytes), warpgroup::advanced(keys, bytes),
                            column > 0);
    }
  }

  __device__ __forceinline__ void accumulate(const PageTile<kHeadSize>& tile) {
    const uint64_t values = warpgroup::describe(&tile);
#pragma unroll
    for (int k = 0; k < kPageTokens / 16; k++) {
#pragma unroll
      for (int block = 0; block < kHeadSize / 64; block++) {
        const int bytes = block * sizeof tile.blocks[0] + k * 16 * sizeof tile.blocks[0][0];
        warpgroup::mma<warpgroup::kTransposed>(reinterpret_cast<float (&)[8][4]>(warp_.sums[8 * block]), weights_[k],
                                               warpgroup::advanced(values, bytes));
      }
    }
  }

  const NinferAttention& op_;
  const Item& item_;
  SharedMemory<kHeadSize>& shared_;
  int team_;
  int turn_parity_;
  Stage stage_;
  WarpAttention<kHeadSize, kPageTokens> warp_;
  uint32_t weights_[kPageTokens / 16][4];
};

#endif

template <int kHeadSize>
__global__ void __launch_bounds__(kThreads, 1) attend_by_warpgroups(const __grid_constant__ AttentionLaunch launch) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<SharedMemory<kHeadSize>*>(memory);
  let_next_kernel_start();
  const Item item(launch, shared.place);
  if (warp_index() == 0) {
    shared.place.find(launch);
    __syncwarp();
    shared.init_barriers(item.queries() > kTeamQueries ? 2 : 1);
  }
  __syncthreads();
  if (item.queries() == 0 && blockIdx.x) return;  // which makes room for the next kernels
  if (item.queries() == 0) return wait_for_inputs();

  // The shuffle tells the compiler that warps do not diverge here.
  if (const int team = __shfl_sync(kAllLanes, threadIdx.x / kFetchThreads, 0); team < kTeams) {
    warpgroup::take_registers<208>();
    Team<kHeadSize>(launch.op, item, shared, team).run();
  } else if (team == kTeams) {
    warpgroup::give_up_registers<72>();
    Fetcher<kHeadSize>(launch.op, item, shared).fill_tiles();
  } else {
    warpgroup::give_up_registers<24>();
    if (threadIdx.x % kFetchThreads == 0) Fetcher<kHeadSize>(launch.op, item, shared).request_pages();
  }
#endif
}

}  // namespace

AttentionKernel warpgroup_attention(Gpu& gpu, int head_size) {
  return with_head_size(head_size, [&](auto size) {
    static_assert(sizeof(SharedMemory<size()>) <= 227 << 10);
    return AttentionKernel{Kernel(gpu, attend_by_warpgroups<size()>, kThreads, sizeof(SharedMemory<size()>)),
                           kTeams * kTeamQueries};
  });
}

}  // namespace ninfer::cuda
