// The experts' grouped matmul for up to 8 rows of each expert.
//
// Bound:   memory, and for one lane its latency: nine experts are too few panels to fill a chip.
// Mapping: a *strip* is 16 outputs by a few steps, and each warp multiplies one. A block asks for all of its strips at
//          once. Long rows are split into several, whose warps are in one block and add their sums in a fixed order.
// Layout:  a warp's tiles go where a panel's step would have the tiles of its 16 rows, so the main loop is the usual
//          one. The bundle's x follows the stages, whole.
#include <algorithm>
#include <bit>

#include "experts.cuh"
#include "matmul_step.cuh"

namespace ninfer::cuda {
namespace {

constexpr int kWarps = kPanelTiles;
constexpr int kThreads = kWarps * kWarp;
constexpr int kStepXBytes = kStepTiles * x_tile_bytes(1);
constexpr int kMostStages = 5;
constexpr int kMostStagedBytes = 48 << 10;  // wider formats take several rounds

// How one side is cut up.
struct Strips {
  int split_shift;  // a row is 2^this strips
  int steps;        // of each; the last ones may have fewer
  int stages;
  int x_offset;  // in shared memory

  explicit Strips(const Side& side) {
    const int across = side.layout.steps_across();
    split_shift = std::bit_width(unsigned(std::min(ceil_div(across, kMostStages), kWarps) - 1));
    steps = ceil_div(across, 1 << split_shift);
    stages = std::min({steps, kMostStages, kMostStagedBytes / side.layout.step_bytes()});
    x_offset = stages * side.layout.step_bytes();
  }

  __host__ __device__ int blocks(const Side& side) const { return side.layout.panels() << split_shift; }
  int shared_bytes(const Side& side) const { return x_offset + side.layout.steps_across() * kStepXBytes; }
};

struct StripLaunch : Projection {
  Strips routed_strips, shared_strips;
  bool bulk_copies;
};

struct Control {
  float4 sums[kWarps][kWarp];
  Barrier filled[kMostStages];  // every warp arrives at each, in every round
};

// The warps of one split are neighbours, and so are their tiles in global memory.
class Strip {
 public:
  __device__ Strip(const StripLaunch& launch, Bundle bundle, const Side& side, const Strips& strips, uint8_t* memory,
                   Control& control)
      : launch_(launch),
        side_(side),
        strips_(strips),
        control_(control),
        bundle_(bundle),
        layout_(side.layout.moved(bundle.distance)),
        memory_(memory),
        warp_(__shfl_sync(kAllLanes, warp_index(), 0)),
        split_warps_(kWarps >> strips.split_shift),
        first_step_((warp_ << strips.split_shift) / kWarps * strips.steps),
        steps_(min(strips.steps, layout_.steps_across() - first_step_)) {}

  __device__ __forceinline__ void run() const {
    const int x_pair = pair_of(warp_), pairs[] = {pair_of(lane_index() % 4 * 2), pair_of(lane_index() % 4 * 2 + 1)};
    fetch_weights(0);
    const int output = (blockIdx.x * split_warps_ + place_in_split()) * kTileRows, g = lane_index() / 4;
    const float2 scales{layout_.row_scales()[output + g], layout_.row_scales()[output + g + 8]};
    if (!launch_.gated) wait_for_inputs();
    fetch_x(launch_.x_row(x_pair));
    float sums[1][4] = {}, factors[2];
#pragma unroll
    for (int i = 0; i < 2; i++) factors[i] = launch_.gated ? launch_.routing.factors[launch_.x_row(pairs[i])] : 1;
    commit_copies();
    wait_for_copies<0>();
    __syncthreads();

    for (int first = 0, parity = 0; first < strips_.steps; first += strips_.stages, parity ^= 1) {
      if (first) {
        fence_async_proxy();
        __syncthreads();
        fetch_weights(first);
      }
      with_format(side_.format, [&]<class Format>(Format) { multiply<Format>(sums, first, parity); });
    }
    if (!gather(sums[0]) || output >= side_.outputs) return;

#pragma unroll
    for (int i = 0; i < 2; i++) {
      if (lane_index() % 4 * 2 + i >= bundle_.count) break;
      NinferBf16* out = launch_.out + int64_t(pairs[i]) * launch_.out_stride + g;
      const float upper = sums[0][i] * scales.x * factors[i], lower = sums[0][i + 2] * scales.y * factors[i];
      if (launch_.gated) {
        out[output / 2] = narrow(silu(upper) * lower);
      } else {
        out[output] = narrow(upper), out[output + 8] = narrow(lower);
      }
    }
  }

 private:
  __device__ int pair_of(int row) const { return launch_.routing.sorted[bundle_.first + min(row, bundle_.count - 1)]; }
  __device__ int place_in_split() const { return warp_ & (split_warps_ - 1); }
  __device__ uint8_t* stage(int index) const { return memory_ + index * layout_.step_bytes(); }

  template <class Format>
  __device__ __forceinline__ void multiply(float (&sums)[1][4], int first, int parity) const {
    const uint8_t* x = memory_ + strips_.x_offset + (first_step_ + first) * kStepXBytes;
#pragma unroll 1
    for (int index = 0; index < strips_.stages; index++, x += kStepXBytes) {
      control_.filled[index].wait(parity);
      if (first + index < steps_) StepProduct<1, false>{layout_, x, stage(index), warp_}.add_to<Format>(sums, [] {});
    }
  }

  // A split's warps take its steps in turn, each for all of them.
  __device__ __forceinline__ void fetch_weights(int first) const {
    const int tile_row = blockIdx.x * split_warps_, down = tile_row % kPanelTiles, slot = warp_ - place_in_split();
    const int tile_bytes = with_format(side_.format, [](auto format) { return Tile<decltype(format)>::kBytes; });
#pragma unroll 1
    for (int index = 0; index < strips_.stages; index++) {
      Barrier& filled = control_.filled[index];
      int total = 0;
      if (first + index < steps_ && (index & (split_warps_ - 1)) == place_in_split()) {
        const uint8_t* source = layout_.step(tile_row * kTileRows, (first_step_ + first + index) * kStepColumns);
        // Of an array with `bytes` for each 16 rows of a panel.
        const auto copy_part = [&](int offset, int bytes) {
          copy(stage(index) + offset + slot * bytes, source + offset + down * bytes, split_warps_ * bytes, filled);
          total += split_warps_ * bytes;
        };
#pragma unroll
        for (int across = 0; across < kStepTiles; across++) copy_part(across * kPanelTiles * tile_bytes, tile_bytes);
        const int scale_bytes = kTileRows * (is_integer(side_.format) ? sizeof(__half) : sizeof(float));
#pragma unroll 1
        for (int group = 0; side_.format >= NINFER_FP8_GROUPS && group < layout_.step_groups(); group++) {
          copy_part((kStepTiles * tile_bytes + group * scale_bytes) * kPanelTiles, scale_bytes);
          if (layout_.zeros_offset()) copy_part(layout_.zeros_offset() + group * kPanelRows, kTileRows);
        }
      }
      if (!launch_.bulk_copies) {
        filled.arrive_after_copies();
      } else if (lane_index() == 0) {
        filled.arrive_expecting(total);
      }
    }
  }

  // By a warp.
  __device__ __forceinline__ void copy(uint8_t* target, const uint8_t* source, int bytes, Barrier& done) const {
    if (!launch_.bulk_copies) {
#pragma unroll 1
      for (int at = lane_index() * 16; at < bytes; at += kWarp * 16) copy_async(target + at, source + at);
    } else if (lane_index() == 0) {
      copy_bulk(target, source, bytes, done, evict_first_policy());
    }
  }

  // Rows past the bundle keep whatever they held, which only their own sums see.
  __device__ __forceinline__ void fetch_x(int x_row) const {
    if (warp_ >= bundle_.count) return;
    const NinferBf16* source = launch_.x + int64_t(x_row) * launch_.x_stride;
    uint8_t* target = memory_ + strips_.x_offset + warp_ * kXRowBytes + swizzled_chunk(warp_, lane_index() % 8) * 16;
#pragma unroll 1
    for (int column = lane_index() * 8; column < layout_.steps_across() * kStepColumns; column += kWarp * 8) {
      copy_async(target + column / kTileColumns * x_tile_bytes(1), source + min(column, side_.inputs - 8),
                 column < side_.inputs);
    }
  }

  // Leaves a row's whole sums with its first strip, and says whether this is that.
  __device__ __forceinline__ bool gather(float (&sums)[4]) const {
    if (split_warps_ == kWarps) return true;
    store_floats(&control_.sums[warp_][lane_index()].x, sums);
    __syncthreads();
    if (warp_ >= split_warps_) return false;
#pragma unroll 1
    for (int warp = warp_ + split_warps_; warp < kWarps; warp += split_warps_) {
      const float4 other = control_.sums[warp][lane_index()];
      sums[0] += other.x, sums[1] += other.y, sums[2] += other.z, sums[3] += other.w;
    }
    return true;
  }

  const StripLaunch& launch_;
  const Side& side_;
  const Strips& strips_;
  Control& control_;
  Bundle bundle_;
  MatrixLayout layout_;
  uint8_t* memory_;
  int warp_, split_warps_, first_step_, steps_;
};

// The grid is [blocks of an expert, bundles].
__global__ void __launch_bounds__(kThreads, 4) project_strips(const __grid_constant__ StripLaunch launch) {
  extern __shared__ __align__(1024) uint8_t memory[];
  __shared__ Control control;
  if (threadIdx.x < kMostStages) {
    control.filled[threadIdx.x].init(launch.bulk_copies ? kWarps : kThreads);
    fence_async_proxy();
  }
  __syncthreads();
  const Bundle bundle = launch.begin(blockIdx.y);
  const Side& side = bundle.shared ? launch.shared : launch.routed;
  const Strips& strips = bundle.shared ? launch.shared_strips : launch.routed_strips;
  if (bundle.count == 0 || blockIdx.x >= strips.blocks(side)) return wait_for_inputs();
  Strip(launch, bundle, side, strips, memory, control).run();
}

}  // namespace

std::optional<Projector> plan_by_strips(Gpu& gpu, const Projection& shapes) {
  const Strips routed(shapes.routed), shared(shapes.shared);
  const int bytes = std::max(routed.shared_bytes(shapes.routed), shared.shared_bytes(shapes.shared));
  if (bytes + round_up(int(sizeof(Control)), 1024) > gpu.shared_bytes_per_block) return std::nullopt;
  const Kernel kernel(gpu, project_strips, kThreads, bytes);
  const int blocks = std::max(routed.blocks(shapes.routed), shared.blocks(shapes.shared));
  return [=, bulk_copies = gpu.features.bulk_copies](const Projection& projection) {
    kernel(dim3(blocks, projection.routing.most_bundles), {projection, routed, shared, bulk_copies});
  };
}

}  // namespace ninfer::cuda
