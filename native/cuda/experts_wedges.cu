// Whole experts for up to 8 rows each, in one kernel.
//
// Bound:    memory, and for one lane its latency.
// Mapping:  a *wedge* is 64 of an expert's hidden values: a panel of gate_up, and a column of down's tiles. It needs
//           nothing of the other wedges, so the weights stream without a pause between the two matrices. Wedges are
//           dealt to the blocks in turn. As in the dense matmul, two teams multiply alternate steps; each has two warps
//           that fetch for it.
// Ordering: for a few rows with no misses, every block routes them itself, which is quicker than a kernel before.
#include <algorithm>

#include "experts.cuh"
#include "experts_choice.cuh"
#include "matmul_ring.cuh"

namespace ninfer::cuda {
namespace {

constexpr int kMultipliers = kTeams * kTeamThreads;
constexpr int kTeamFetchers = 2;  // one alone starts copies about as fast as they are used
constexpr int kThreads = kMultipliers + kTeams * kTeamFetchers * kWarp;
constexpr int kMostOwn = 64;  // of the wedges, by one block
constexpr int kRowScaleBytes = kPanelRows * sizeof(float);
constexpr int kRingBytes = 96 << 10;  // more in flight only holds up other loads
static_assert(kPanelRows / 2 == kTileColumns && kThreads >= kMostOwn * kWedgePairs);

struct Matrices {
  Side up, down;
};

struct WedgeLaunch {
  NinferExperts op;
  Matrices routed, shared;
  Routing routing;
  WedgeResults results;
  PairRows rows;
  int own_count;  // the most wedges that a block has
  int stage_bytes, stages;
  int yielding_stages;  // of a block that has a wedge fewer than others
  bool bulk_copies;

  __device__ const Matrices& matrices(bool of_shared) const { return of_shared ? shared : routed; }
};

struct Wedge {
  int64_t distance;  // as in Bundle
  int index;         // among its expert's
  int16_t count;     // 0 if there is nothing to do
  bool shared;
  int16_t pairs[kWedgePairs];
};

// An expert's bundles are numbered by their place in `bundled`, which does not depend on the order of the warps.
struct Tally {
  static constexpr int kWords = ceil_div(NINFER_MOST_EXPERTS + 1, 64);

  uint32_t rows_of[kThreads];                                    // for each expert, a bit for each row that chose it
  uint64_t bundled[kMostSelfRoutedRows / kWedgePairs * kWords];  // a bit for each expert's first, then for its second
  float factors[kMostSelfRoutedRows];
};
static_assert(kThreads > NINFER_MOST_EXPERTS && kThreads >= kMostSelfRoutedRows * kWarp);

struct Control {
  alignas(128) uint8_t hidden[x_tile_bytes(1)];
  float4 handed_over[kTeamThreads];
  StageBarriers stages[kMostStages];
  Wedge own[kMostOwn];
  Tally tally;
  int used_stages;
};

// By the block, with a warp for each row and a lane for each of its pairs.
__device__ __forceinline__ void route_own(const WedgeLaunch& launch, Control& control, int row) {
  const NinferExperts& op = launch.op;
  Tally& tally = control.tally;
  Choice choice{-1};
  if (row < op.batch.row_count) choice = choose(op, row);
  const int expert = choice.expert, pair = row * (op.chosen + 1) + lane_index();
  const bool shared = expert == op.expert_count;
  const auto bit_of = [&](int earlier_rows) { return earlier_rows / kWedgePairs * Tally::kWords * 64 + expert; };
  if (expert >= 0) {
    const int bit = bit_of(__popc(atomicOr(&tally.rows_of[expert], 1 << row)));
    atomicOr(reinterpret_cast<uint32_t*>(tally.bundled) + bit / 32, 1 << bit % 32);
    if (lane_index() == 0) tally.factors[row] = choice.factor;
    if (blockIdx.x == 0) launch.routing.weights[pair] = choice.weight;
    if (blockIdx.x == 0 && op.uses && !shared) atomicAdd(op.uses + expert, 1);
  }
  __syncthreads();
  if (row >= op.batch.row_count) return;

  const uint32_t rows = tally.rows_of[max(expert, 0)];
  const int earlier_rows = __popc(rows & (1 << row) - 1), bit = max(bit_of(earlier_rows), 0);
  constexpr int kAllWords = sizeof tally.bundled / sizeof(uint64_t);
  const int through_word = warp_running_sum(lane_index() < kAllWords ? __popcll(tally.bundled[lane_index()]) : 0);
  const int bundle = __shfl_sync(kAllLanes, through_word, bit / 64) - __popcll(tally.bundled[bit / 64] >> bit % 64);
  if (threadIdx.x == kWarp - 1) {
    const int wedges = through_word * launch.results.wedges;
    if (blockIdx.x > (wedges - 1) % gridDim.x) control.used_stages = launch.yielding_stages;
  }
  if (expert < 0) return;

  const int first = bundle * launch.results.wedges, place = earlier_rows % kWedgePairs;
  for (int own = ceil_div(max(first - int(blockIdx.x), 0), gridDim.x);; own++) {
    const int index = own * gridDim.x + blockIdx.x - first;
    if (index >= launch.matrices(shared).up.layout.panels()) break;
    Wedge& wedge = control.own[own];
    wedge.pairs[place] = pair;
    if (place) continue;
    wedge.distance = shared ? 0 : expert * op.expert_bytes;
    wedge.index = index, wedge.shared = shared;
    wedge.count = min(__popc(rows) - earlier_rows, kWedgePairs);
  }
}

// By the block, from the routing of the kernel before.
__device__ __forceinline__ void look_up_own(const WedgeLaunch& launch, Control& control) {
  const int own = threadIdx.x / kWedgePairs, place = threadIdx.x % kWedgePairs, number = own * gridDim.x + blockIdx.x;
  const int bundle_index = number / launch.results.wedges, index = number % launch.results.wedges;
  if (bundle_index >= launch.routing.most_bundles) return;
  const Bundle bundle = launch.routing.bundles[bundle_index];
  if (place >= bundle.count || index < bundle.host_spans * kSpanWedges) return;
  if (index >= launch.matrices(bundle.shared).up.layout.panels()) return;
  Wedge& wedge = control.own[own];
  wedge.pairs[place] = launch.routing.sorted[bundle.first + place];
  if (place == 0)
    wedge.distance = bundle.distance, wedge.index = index, wedge.count = bundle.count, wedge.shared = bundle.shared;
}

// A stage of down has one tile across, in its usual place. A panel's row scales end a stage. Each public method is the
// whole life of some of the team's warps.
class Team {
 public:
  __device__ Team(const WedgeLaunch& launch, Control& control, uint8_t* memory, int team)
      : launch_(launch),
        control_(control),
        ring_(memory, control.stages, launch.stage_bytes, __shfl_sync(kAllLanes, control.used_stages, 0)),
        team_(team) {
    ring_.advance(team);
  }

  __device__ __forceinline__ void fetch(int fetcher) {
    for_each_wedge([&](const Wedge& wedge, const Matrices& matrices, int index) {
      fetch_up(wedge, matrices.up, index, fetcher);
      fetch_down(wedge, matrices.down, index, fetcher);
    });
    outlast_copies();
  }

  __device__ __forceinline__ void multiply(int warp, const float* factors) {
    for_each_wedge([&](const Wedge& wedge, const Matrices& matrices, int index) {
      int pairs[2];  // of this lane's sums; -1 past the last
#pragma unroll
      for (int i = 0; i < 2; i++) {
        const int place = lane_index() % 4 * 2 + i;
        pairs[i] = place < wedge.count ? wedge.pairs[place] : -1;
      }
      go_up(matrices.up, warp, pairs, factors);
      go_down(matrices.down, warp, pairs, index);
    });
  }

 private:
  // The shuffles tell the compiler that warps do not diverge.
  template <class Body>
  __device__ __forceinline__ void for_each_wedge(Body body) const {
#pragma unroll 1
    for (int own = 0; own < launch_.own_count; own++) {
      const Wedge& wedge = control_.own[own];
      if (__shfl_sync(kAllLanes, wedge.count, 0) == 0) continue;
      body(wedge, launch_.matrices(__shfl_sync(kAllLanes, wedge.shared, 0)), __shfl_sync(kAllLanes, wedge.index, 0));
    }
  }

  // A stage always has the same fetcher, who therefore cannot be two laps ahead of it.
  __device__ bool fills_stage(int fetcher) const { return ring_.stage() / kTeams % kTeamFetchers == fetcher; }

  __device__ uint8_t* row_scales() const { return ring_.x_tile(0) + launch_.stage_bytes - kRowScaleBytes; }

  __device__ float2 own_row_scales(int warp) const {
    const float* scales = reinterpret_cast<const float*>(row_scales()) + warp * kTileRows + lane_index() / 4;
    return {scales[0], scales[8]};
  }

  __device__ __forceinline__ void copy(uint8_t* target, const void* source, int bytes) const {
    if (!launch_.bulk_copies) return copy_bytes_async(target, static_cast<const uint8_t*>(source), bytes);
    if (lane_index() != 0) return;
    ring_.filled().expect(bytes);
    copy_bulk(target, source, bytes, ring_.filled(), evict_first_policy());
  }

  // Rows of x past the bundle hold anything, which only their own sums see.
  __device__ __forceinline__ void fetch_up(const Wedge& wedge, const Side& side, int panel, int fetcher) {
    const MatrixLayout layout = side.layout.moved(wedge.distance);
    const int chunk = lane_index() % 16, count = wedge.count;
#pragma unroll 1
    for (int step = team_; step < layout.steps_across(); step += kTeams, ring_.advance(kTeams)) {
      if (!fills_stage(fetcher)) continue;
      ring_.wait_until_emptied();
      copy(ring_.weights(), layout.step(panel * kPanelRows, step * kStepColumns), layout.step_bytes());
      if (step == 0) copy(row_scales(), layout.row_scales() + panel * kPanelRows, kRowScaleBytes);
      const int column = step * kStepColumns + chunk * 8;
#pragma unroll 1
      for (int place = lane_index() / 16; place < count; place += 2) {
        const NinferBf16* row = launch_.op.residual.normed.values + launch_.rows.of(wedge.pairs[place]) * side.inputs;
        copy_async(ring_.x_tile(chunk / 8) + place * kXRowBytes + swizzled_chunk(place, chunk % 8) * 16,
                   row + min(column, side.inputs - 8), column < side.inputs);
      }
      __syncwarp();
      ring_.filled().arrive_after_copies();
    }
  }

  __device__ __forceinline__ void fetch_down(const Wedge& wedge, const Side& side, int tile, int fetcher) {
    const MatrixLayout layout = side.layout.moved(wedge.distance);
    const int tile_bytes = side.tiles_bytes / kStepTiles, offset = tile % kStepTiles * tile_bytes;
    const int scale_bytes = layout.step_bytes() - side.tiles_bytes;
#pragma unroll 1
    for (int panel = team_; panel < layout.panels(); panel += kTeams, ring_.advance(kTeams)) {
      if (!fills_stage(fetcher)) continue;
      const uint8_t* step = layout.step(panel * kPanelRows, tile * kTileColumns);
      ring_.wait_until_emptied();
      copy(ring_.weights() + offset, step + offset, tile_bytes);
      if (scale_bytes) copy(ring_.weights() + side.tiles_bytes, step + side.tiles_bytes, scale_bytes);
      copy(row_scales(), layout.row_scales() + panel * kPanelRows, kRowScaleBytes);
      __syncwarp();
      ring_.filled().arrive_after_copies();
    }
  }

  // Leaves the hidden values as a tile of x.
  __device__ __forceinline__ void go_up(const Side& side, int warp, const int (&pairs)[2], const float* factors) {
    const float own_factors[] = {factors[launch_.rows.of(max(pairs[0], 0))],
                                 factors[launch_.rows.of(max(pairs[1], 0))]};
    float sums[1][4] = {};
    float2 scales{};
    with_format(side.format, [&]<class Format>(Format) {
#pragma unroll 1
      for (int step = team_; step < side.layout.steps_across(); step += kTeams, ring_.advance(kTeams)) {
        ring_.wait_until_filled();
        if (step == 0) scales = own_row_scales(warp);
        StepProduct<1, false>{side.layout, ring_.x_tile(0), ring_.weights(), warp}.add_to<Format>(sums, [] {});
        ring_.mark_emptied_after(sums, scales.x * scales.y);
      }
    });

    float4& handed_over = control_.handed_over[threadIdx.x % kTeamThreads];
    if (team_) store_floats(&handed_over.x, sums[0]);
    sync_threads<kMultipliers>(1);
    if (team_ == 0) {
      float others[4];
      load_floats(others, &handed_over.x);
#pragma unroll
      for (int i = 0; i < 2; i++) {
        const int place = lane_index() % 4 * 2 + i;
        const float gate = (sums[0][i] + others[i]) * scales.x * own_factors[i];
        const float up = (sums[0][i + 2] + others[i + 2]) * scales.y * own_factors[i];
        uint8_t* chunk = control_.hidden + place * kXRowBytes + swizzled_chunk(place, warp) * 16;
        reinterpret_cast<NinferBf16*>(chunk)[lane_index() / 4] = narrow(silu(gate) * up);
      }
    }
    sync_threads<kMultipliers>(1);
  }

  __device__ __forceinline__ void go_down(const Side& side, int warp, const int (&pairs)[2], int tile) {
    uint32_t* results[2];
#pragma unroll
    for (int i = 0; i < 2; i++) results[i] = launch_.results.words(pairs[i], tile) + lane_index() / 4;
    with_format(side.format, [&]<class Format>(Format) {
#pragma unroll 1
      for (int panel = team_; panel < side.layout.panels(); panel += kTeams, ring_.advance(kTeams)) {
        float sums[1][4] = {};
        ring_.wait_until_filled();
        const float2 scales = own_row_scales(warp);
        const StepProduct<1, false, 1> product{side.layout, control_.hidden, ring_.weights(), warp, tile % kStepTiles};
        product.add_to<Format>(sums, [] {});
        ring_.mark_emptied_after(sums, scales.x * scales.y);
        const uint32_t output = panel * kPanelRows + warp * kTileRows;
#pragma unroll
        for (int i = 0; i < 2; i++) {
          const uint32_t word = make_pair(sums[0][i] * scales.x, sums[0][i + 2] * scales.y);
          if (pairs[i] >= 0 && output < side.outputs) results[i][output / 2] = word;
        }
      }
    });
  }

  const WedgeLaunch& launch_;
  Control& control_;
  Ring<1> ring_;
  int team_;
};

__global__ void __launch_bounds__(kThreads, 1) multiply_wedges(const __grid_constant__ WedgeLaunch launch) {
  extern __shared__ __align__(128) uint8_t shared[];
  let_next_kernel_start();
  uint8_t* memory = in_register(shared);
  auto& control = *reinterpret_cast<Control*>(memory);
  const int warp = __shfl_sync(kAllLanes, warp_index(), 0), fetcher = warp - kTeams * kPanelTiles;
  if (warp < kMostStages && lane_index() == 0) {
    control.stages[warp].init(kWarp);
    fence_async_proxy();
  }
  if (threadIdx.x < kMostOwn) control.own[threadIdx.x].count = 0;
  if (threadIdx.x < sizeof control.tally.bundled / sizeof(uint64_t)) control.tally.bundled[threadIdx.x] = 0;
  control.tally.rows_of[threadIdx.x] = 0;
  if (threadIdx.x == 0) control.used_stages = launch.stages;
  __syncthreads();

  const bool routes = routes_itself(launch.op);
  wait_for_inputs();
  routes ? route_own(launch, control, warp) : look_up_own(launch, control);
  __syncthreads();

  Team team(launch, control, memory + sizeof(Control), fetcher < 0 ? warp / kPanelTiles : fetcher % kTeams);
  if (fetcher >= 0) return team.fetch(fetcher / kTeams);
  team.multiply(warp % kPanelTiles, routes ? control.tally.factors : launch.routing.factors);
}

}  // namespace

std::function<void(const Routing&, const WedgeResults&)> plan_wedges(Gpu& gpu, const NinferExperts& op, int wedges) {
  WedgeLaunch launch{.op = op,
                     .routed = {Side(op.first.gate_up), Side(op.first.down)},
                     .shared = {Side(op.shared.gate_up), Side(op.shared.down)},
                     .rows = PairRows(op),
                     .bulk_copies = gpu.features.bulk_copies};
  for (const Side& side : {launch.routed.up, launch.routed.down, launch.shared.up, launch.shared.down}) {
    const int bytes = round_up(Ring<1>::kXBytes + side.layout.step_bytes() + kRowScaleBytes, 128);
    launch.stage_bytes = std::max(launch.stage_bytes, bytes);
  }
  const int room = gpu.shared_bytes_per_block - sizeof(Control);
  launch.stages = stages_that_fit(std::min(room, std::max(kRingBytes, 4 * launch.stage_bytes)), launch.stage_bytes);
  // Memory serves each block by what it has in flight. With less for those that have less to do, all end together.
  launch.yielding_stages = launch.stages - (launch.stages > 2 * kTeams ? kTeams : 0);
  const int blocks = std::max(std::min(wedges, gpu.multiprocessors), ceil_div(wedges, kMostOwn));
  launch.own_count = ceil_div(wedges, blocks);
  const Kernel kernel(gpu, multiply_wedges, kThreads, sizeof(Control) + launch.stages * launch.stage_bytes);
  return [=](const Routing& routing, const WedgeResults& results) mutable {
    launch.routing = routing, launch.results = results;
    kernel(blocks, launch);
  };
}

}  // namespace ninfer::cuda
