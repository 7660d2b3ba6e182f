// The experts' grouped matmul for up to 8 rows of each expert.
//
// Bound:   memory, and for one lane its latency: nine experts are too few panels to fill a chip.
// Mapping: a *strip* is 16 outputs by a few steps. Each warp fetches and multiplies one, without waiting for the
//          others, which is faster than bulk copies for the block. Long rows are several strips, whose warps are in one
//          block and add their sums in a fixed order.
// Layout:  a warp keeps its tiles where a panel's step would have the tiles of its 16 rows, so the main loop is the
//          usual one. The bundle's x follows the stages, whole.
#include <algorithm>
#include <bit>

#include "experts.cuh"
#include "matmul_step.cuh"

namespace ninfer::cuda {
namespace {

constexpr int kWarps = kPanelTiles;
constexpr int kThreads = kWarps * kWarp;
constexpr int kStepXBytes = kStepTiles * x_tile_bytes(1);
constexpr int kUsualSteps = 5;

// About 40 KB are in flight for each block, whatever the format.
template <class Format>
constexpr int kStages = kUsualSteps * 4 / Format::kBits;

// How one side is cut up.
struct Strips {
  int split_shift;  // a row is 2^this strips
  int steps;        // of each; the last ones may have fewer
  int x_start;      // in shared memory

  explicit Strips(const Side& side) {
    const int across = side.layout.steps_across();
    split_shift = std::bit_width(unsigned(std::min(ceil_div(across, kUsualSteps), kWarps) - 1));
    steps = ceil_div(across, 1 << split_shift);
    const int stages = with_format(side.format, [](auto format) { return kStages<decltype(format)>; });
    x_start = std::min(stages, steps) * side.layout.step_bytes();
  }

  __host__ __device__ int blocks(const Side& side) const { return side.layout.panels() << split_shift; }
  int shared_bytes(const Side& side) const { return x_start + side.layout.steps_across() * kStepXBytes; }
};

struct StripLaunch : Projection {
  Strips routed_strips, shared_strips;
};

using PartialSums = float4[kWarps][kWarp];

class Strip {
 public:
  __device__ Strip(const StripLaunch& launch, Bundle bundle, const Side& side, const Strips& strips, uint8_t* memory)
      : launch_(launch),
        bundle_(bundle),
        side_(side),
        layout_(side.layout.moved(bundle.distance)),
        weights_(memory),
        x_(memory + strips.x_start),
        warp_(__shfl_sync(kAllLanes, warp_index(), 0)),
        splits_(1 << strips.split_shift),
        tile_row_((blockIdx.x * kWarps + warp_) >> strips.split_shift),
        first_step_((warp_ & (splits_ - 1)) * strips.steps),
        steps_(min(strips.steps, layout_.steps_across() - first_step_)) {}

  __device__ __forceinline__ void run(PartialSums& partials) const {
    const int x_pair = pair_of(warp_), pairs[] = {pair_of(lane_index() % 4 * 2), pair_of(lane_index() % 4 * 2 + 1)};
    const float* row_scales = layout_.row_scales() + tile_row_ * kTileRows + lane_index() / 4;
    const float2 scales = first_step_ ? float2{} : float2{row_scales[0], row_scales[8]};
    float sums[1][4] = {}, factors[2];
    with_format(side_.format, [&]<class Format>(Format) {
      start<Format>(x_pair);
#pragma unroll
      for (int i = 0; i < 2; i++) factors[i] = launch_.gated ? launch_.routing.factors[launch_.x_row(pairs[i])] : 1;
      multiply<Format>(sums);
    });
    if (!gather(sums[0], partials)) return;

    const int output = tile_row_ * kTileRows, g = lane_index() / 4;
#pragma unroll
    for (int i = 0; i < 2; i++) {
      if (lane_index() % 4 * 2 + i >= bundle_.count || output >= side_.outputs) return;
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

  // Each step is a group of copies. x joins the first, unless the kernel before is still making it.
  template <class Format>
  __device__ __forceinline__ void start(int x_pair) const {
#pragma unroll 1
    for (int step = 0; step < kStages<Format>; step++) {
      fetch_weights<Format>(step, step);
      if (step == 0 && launch_.gated) fetch_x(x_pair);
      commit_copies();
    }
    if (launch_.gated) return;
    wait_for_inputs();
    fetch_x(x_pair);
    commit_copies();
    wait_for_copies<0>();
  }

  template <class Format>
  __device__ __forceinline__ void multiply(float (&sums)[1][4]) const {
    wait_for_copies<kStages<Format> - 1>();
    __syncthreads();
#pragma unroll 1
    for (int step = 0, stage = 0; step < steps_; step++, stage = stage + 1 < kStages<Format> ? stage + 1 : 0) {
      const uint8_t* x = x_ + (first_step_ + step) * kStepXBytes;
      StepProduct<1, false>{layout_, x, weights_ + stage * layout_.step_bytes(), warp_}.add_to<Format>(sums, [] {});
      __syncwarp();
      fetch_weights<Format>(step + kStages<Format>, stage);
      commit_copies();
      wait_for_copies<kStages<Format> - 1>();
      __syncwarp();
    }
  }

  template <class Format>
  __device__ __forceinline__ void fetch_weights(int step, int stage) const {
    using Shape = Tile<Format>;
    if (step >= steps_) return;
    const uint8_t* source = layout_.step(tile_row_ * kTileRows, 0) + (first_step_ + step) * layout_.step_bytes();
    uint8_t* target = weights_ + stage * layout_.step_bytes();
    const int down = uint32_t(tile_row_) % kPanelTiles;
    // Starting at a whole line saves a request, and their number is what limits the link to the host.
    const int skew = down * Shape::kBytes % 128;
    const auto copy = [&](int to, int from) { copy_async(target + to, source + from); };
#pragma unroll
    for (int i = 0; i < kStepTiles * ceil_div(Shape::kBytes, kWarp * 16); i++) {
      const int across = i % kStepTiles, at = (i / kStepTiles * kWarp + lane_index()) * 16;
      const int turned = at + skew < Shape::kBytes ? at + skew : at + skew - Shape::kBytes;
      if (at < Shape::kBytes) copy(Shape::offset(across, warp_) + turned, Shape::offset(across, down) + turned);
    }
    if constexpr (kHasGroupScales<Format>) {
      // Eight lanes for each group: some for the scales, and the last for the zeros.
      constexpr int kScaleBytes = sizeof(typename Format::GroupScale);
      const int group = lane_index() / 8, at = lane_index() % 8 * 16;
      const int to = group * kPanelRows + warp_ * kTileRows, from = group * kPanelRows + down * kTileRows;
      if (group >= layout_.step_groups()) return;
      if (at < kTileRows * kScaleBytes) {
        copy(Shape::kStepBytes + to * kScaleBytes + at, Shape::kStepBytes + from * kScaleBytes + at);
      } else if (lane_index() % 8 == 7 && layout_.zeros_offset()) {
        copy(layout_.zeros_offset() + to, layout_.zeros_offset() + from);
      }
    }
  }

  // A warp for each row. Rows past the bundle hold anything, which only their own sums see.
  __device__ __forceinline__ void fetch_x(int x_pair) const {
    if (warp_ >= bundle_.count) return;
    const NinferBf16* source = launch_.x + int64_t(launch_.x_row(x_pair)) * launch_.x_stride;
    uint8_t* target = x_ + warp_ * kXRowBytes + swizzled_chunk(warp_, lane_index() % 8) * 16;
#pragma unroll 1
    for (uint32_t column = lane_index() * 8; column < layout_.steps_across() * kStepColumns; column += kWarp * 8) {
      copy_async(target + column / kTileColumns * x_tile_bytes(1), source + min(column, side_.inputs - 8),
                 column < side_.inputs);
    }
  }

  // Leaves a row's whole sums with its first strip, and says whether this is that.
  __device__ __forceinline__ bool gather(float (&sums)[4], PartialSums& partials) const {
    if (splits_ == 1) return true;
    store_floats(&partials[warp_][lane_index()].x, sums);
    __syncthreads();
    if (first_step_) return false;
#pragma unroll 1
    for (int split = 1; split < splits_; split++) {
      const float4 other = partials[warp_ + split][lane_index()];
      sums[0] += other.x, sums[1] += other.y, sums[2] += other.z, sums[3] += other.w;
    }
    return true;
  }

  const StripLaunch& launch_;
  Bundle bundle_;
  const Side& side_;
  MatrixLayout layout_;
  uint8_t *weights_, *x_;
  int warp_, splits_, tile_row_, first_step_, steps_;
};

// The grid is [blocks of an expert, bundles].
__global__ void __launch_bounds__(kThreads, 3) project_strips(const __grid_constant__ StripLaunch launch) {
  extern __shared__ __align__(128) uint8_t shared[];
  __shared__ PartialSums partials;
  // Through a shuffle, or the compiler would read the address from a slow special register again and again.
  auto* memory = static_cast<uint8_t*>(__cvta_shared_to_generic(__shfl_sync(kAllLanes, shared_address(shared), 0)));
  const Bundle bundle = launch.begin(blockIdx.y);
  const Side& side = bundle.shared ? launch.shared : launch.routed;
  const Strips& strips = bundle.shared ? launch.shared_strips : launch.routed_strips;
  if (bundle.count == 0 || blockIdx.x >= strips.blocks(side)) return wait_for_inputs();
  Strip(launch, bundle, side, strips, memory).run(partials);
}

}  // namespace

std::optional<Projector> plan_by_strips(Gpu& gpu, const Projection& shapes) {
  const Strips routed(shapes.routed), shared(shapes.shared);
  const int bytes = std::max(routed.shared_bytes(shapes.routed), shared.shared_bytes(shapes.shared));
  if (bytes + int(sizeof(PartialSums)) > gpu.shared_bytes_per_block) return std::nullopt;
  const Kernel kernel(gpu, project_strips, kThreads, bytes);
  const int blocks = std::max(routed.blocks(shapes.routed), shared.blocks(shapes.shared));
  return [=](const Projection& projection) {
    kernel(dim3(blocks, projection.routing.most_bundles), {projection, routed, shared});
  };
}

}  // namespace ninfer::cuda
