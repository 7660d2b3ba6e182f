// y = epilogue(x * W^T) for packed W and more rows of x than one pass streams, with warpgroup MMAs.
//
// Bound:    the tensor cores. W is decoded on its way into them, so no expanded copy goes through memory.
// Mapping:  a band is 64, 96 or 128 rows of x, and a pair is two panels of W. A block keeps to one band, and each of
// its two
//           multiplying warpgroups takes one panel of a pair. A crew is a block for each band; they go through the same
//           weights together, so that memory delivers those once.
//           The crews first take whole pairs in turn. Then they share the steps of the remaining pairs equally, and
//           leave pieces: sums that a second kernel adds up, in order, and finishes.
// Ordering: the ring fills with W before wait_for_inputs().
#pragma once

#include "matmul.cuh"
#include "matmul_ring.cuh"

namespace ninfer::cuda::banded {

constexpr int kPairPanels = 2;
constexpr int kWarpgroupWarps = 4;
constexpr int kWarpTiles = kPanelTiles / kWarpgroupWarps;
constexpr int kMultiplyingWarps = kPairPanels * kWarpgroupWarps;
constexpr int kThreads = (kMultiplyingWarps + kWarpgroupWarps) * kWarp;
constexpr int kMostGroups = 16;  // of 8 rows, in a band
constexpr int kNormWarps = 2;
static_assert(kMultiplyingWarps == kPanelTiles, "StageBarriers counts on it");

// One of the joined matrices.
struct Part {
  MatrixLayout layout;
  int format;
  int outputs;
  int first_column;
  int end_pair;  // counting through all the parts
  int first_pair;

  __device__ int first_panel(int pair) const { return (pair - first_pair) * kPairPanels; }
  __device__ int panels_in(int pair) const { return min(layout.panels() - first_panel(pair), kPairPanels); }
};

// A pair's steps from `begin` to `end`.
struct Run {
  int pair;
  int begin;
  int end;
};

struct Division {
  int bands;
  int crews;
  int steps;           // of a pair
  int whole_pairs;     // the first ones, which are not shared
  int finished_pairs;  // the first ones, which leave no pieces: the whole pairs, or none
  int shared_steps;    // of all the other pairs
  int sharers;         // the first crews

  __device__ int first_shared_step(int crew) const { return uint32_t(shared_steps) * crew / sharers; }
  __device__ int sharer_of(int step) const { return (uint32_t(step + 1) * sharers - 1) / shared_steps; }

  // A shared pair's pieces are those from its first step to its last. No two pairs have one in common, since pairs
  // and sharers both only go up.
  __device__ int piece_of(int pair, int step) const {
    return pair - finished_pairs + (pair < whole_pairs ? 0 : sharer_of((pair - whole_pairs) * steps + step));
  }

  template <class Body>
  __device__ __forceinline__ void for_each_run(int crew, Body body) const {
    const int end = crew < sharers ? first_shared_step(crew + 1) : 0;
    int step = crew < sharers ? first_shared_step(crew) : 0;
    for (int pair = crew; pair < whole_pairs || step < end; pair += crews) {
      Run run{pair, 0, steps};
      if (pair >= whole_pairs) {
        run = {whole_pairs + step / steps, step % steps, min(step % steps + end - step, steps)};
        step += run.end - run.begin;
      }
      body(run);
    }
  }
};

// A piece of one band, as the lanes hold it.
template <int kGroups>
struct Piece {
  float4 sums[kPairPanels][kPanelTiles][kGroups][kWarp];
};

struct Work {
  Part parts[NINFER_MAX_JOINED];
  Division division;
  void* pieces;  // [pieces, bands]
  NinferMatmul op;

  __device__ const Part& part_of(int pair) const {
    const Part* part = parts;
    while (pair >= part->end_pair) part++;
    return *part;
  }

  template <int kGroups>
  __device__ Piece<kGroups>& piece(int index, int band) const {
    return static_cast<Piece<kGroups>*>(pieces)[index * division.bands + band];
  }
};

struct Launch {
  CUtensorMap x_map;
  int stage_bytes;
  int stages;
  Work work;
};

// Four 8 x 8 matrices on their way out. The padding spreads a row of each over the banks.
using Outgoing = uint4[4][8 + 2];

// What follows the ring in shared memory.
struct Control {
  Outgoing outgoing[kMultiplyingWarps][2];
  alignas(8) float norm_factors[8 * kMostGroups];
  StageBarriers stages[kMostStages];
  Barrier norm_ready;
};

// Each public method is the whole life of some of the block's warps.
template <int kGroups>
class Band {
 public:
  __device__ Band(const Launch& launch, uint8_t* memory, Control& control)
      : launch_(launch),
        work_(launch.work),
        control_(control),
        ring_(memory, control.stages, launch.stage_bytes, launch.stages),
        band_(blockIdx.x % work_.division.bands),
        crew_(blockIdx.x / work_.division.bands) {}

  // By one thread.
  __device__ void fetch_weights() {
    const uint64_t policy = evict_first_policy();
    work_.division.for_each_run(crew_, [&](Run run) {
      const Part& part = work_.part_of(run.pair);
      const int bytes = part.layout.step_bytes(), panels = part.panels_in(run.pair);
      for (int step = run.begin; step < run.end; step++, ring_.advance()) {
        ring_.wait_until_emptied();
        ring_.filled().arrive_expecting(panels * bytes);
        for (int i = 0; i < panels; i++) {
          const uint8_t* source = part.layout.step((part.first_panel(run.pair) + i) * kPanelRows, step * kStepColumns);
          copy_bulk(ring_.weights() + i * bytes, source, bytes, ring_.filled(), policy);
        }
      }
    });
  }

  // By one thread. What lies outside x arrives as zeros.
  __device__ void fetch_x() {
    prefetch_tensor_map(launch_.x_map);
    wait_for_inputs();
    work_.division.for_each_run(crew_, [&](Run run) {
      for (int step = run.begin; step < run.end; step++, ring_.advance()) {
        ring_.wait_until_emptied();
        ring_.filled().arrive_expecting(ring_.kXBytes);
#pragma unroll
        for (int tile = 0; tile < kStepTiles; tile++) {
          const int column = step * kStepColumns + tile * kTileColumns;
          copy_box(ring_.x_tile(tile), launch_.x_map, column, first_row(), ring_.filled());
        }
      }
    });
  }

  __device__ void finish_norm() {
    wait_for_inputs();
    for (int row = threadIdx.x % (kNormWarps * kWarp); row < kRows; row += kNormWarps * kWarp) {
      if (crew_ >= work_.division.finished_pairs) break;
      control_.norm_factors[row] = norm_factor<1>(work_.op, min(first_row() + row, work_.op.rows - 1));
    }
    control_.norm_ready.arrive();
  }

  // The compiler must know that the argument is the same in every lane.
  __device__ void multiply(int warp) {
    const int side = warp / kWarpgroupWarps, first_tile = warp % kWarpgroupWarps * kWarpTiles;
    wait_for_inputs();
    work_.division.for_each_run(crew_, [&](Run run) {
      const Part& part = work_.part_of(run.pair);
      // Where a pair has only one panel, the second warpgroup multiplies that too, and keeps nothing.
      const int panel = min(side, part.panels_in(run.pair) - 1);
      const int first_output = (part.first_panel(run.pair) + panel) * kPanelRows + first_tile * kTileRows;
      float scales[2 * kWarpTiles];
#pragma unroll
      for (int i = 0; i < 2 * kWarpTiles; i++) {
        scales[i] = part.layout.row_scales()[first_output + 8 * i + lane_index() / 4];
      }
      Sums sums = {};
      with_format(part.format, [&]<class Format>(Format) {
        multiply_steps<Format>(sums, part.layout, run.end - run.begin, panel, first_tile);
      });
      if (panel != side) return;
      if (run.pair >= work_.division.finished_pairs) return leave_piece(sums, run, side, first_tile);
      control_.norm_ready.wait(0);
      finish(sums, scales, part, first_output, control_.outgoing[warp]);
    });
  }

 private:
  static constexpr int kRows = 8 * kGroups;

  // As in matmul_step.cuh, for each of the warp's tiles.
  using Sums = float[kWarpTiles][kGroups][4];

  __device__ int first_row() const { return band_ * kRows; }

  // One tile is decoded while the tensor cores have the other. The pause between steps is the other warpgroup's turn:
  // with operands in flight from one to the next, ptxas reserves every format's for good, and serializes the MMAs.
  template <class Format>
  __device__ __forceinline__ void multiply_steps(Sums& sums, const MatrixLayout layout, int steps, int panel,
                                                 int first_tile) {
    for (auto& tile : sums) warpgroup::pin(tile);
#pragma unroll 1
    for (int step = 0; step < steps; step++, ring_.advance()) {
      ring_.wait_until_filled();
      const uint8_t* weights = ring_.weights() + panel * layout.step_bytes();
      const uint64_t x = warpgroup::describe(ring_.x_tile(0));
#pragma unroll
      for (int i = 0; i < kStepTiles * kWarpTiles; i++) {
        const int across = i / kWarpTiles, tile = i % kWarpTiles;
        TileShare<Format> share;
        uint32_t operands[4][4];
        share.load(layout, weights, across, first_tile + tile);
        if (i > 1) warpgroup::wait_for_batches<1>();
        share.decode(operands);
        warpgroup::pin(operands);
        warpgroup::begin_batch();
#pragma unroll
        for (int k = 0; k < 4; k++) {
          const int bytes = across * x_tile_bytes(kGroups) + k * 16 * sizeof(NinferBf16);
          warpgroup::mma(sums[tile], operands[k], warpgroup::advanced(x, bytes));
        }
        warpgroup::commit_batch();
      }
      warpgroup::wait_for_batches();
      for (auto& tile : sums) warpgroup::pin(tile);
      ring_.mark_emptied();
    }
  }

  __device__ __forceinline__ void leave_piece(const Sums& sums, Run run, int side, int first_tile) const {
    Piece<kGroups>& piece = work_.template piece<kGroups>(work_.division.piece_of(run.pair, run.begin), band_);
#pragma unroll
    for (int i = 0; i < kWarpTiles * kGroups; i++) {
      const int tile = i / kGroups, group = i % kGroups;
      store_floats(&piece.sums[side][first_tile + tile][group][lane_index()].x, sums[tile][group]);
    }
  }

  // For the epilogues that only write. BF16 goes out in whole runs of 8 outputs.
  __device__ __forceinline__ void finish(const Sums& sums, const float (&scales)[2 * kWarpTiles], const Part& part,
                                         int first_output, Outgoing (&outgoing)[2]) const {
    const NinferMatmul& op = work_.op;
    // Of rows 2t and 2t + 1 of the group, and of output g in the warp's `eight`.
    const auto result = [&](int group, int eight) {
      const float2 factors = reinterpret_cast<const float2*>(control_.norm_factors)[group * 4 + lane_index() % 4];
      const float* two = sums[eight / 2][group] + eight % 2 * 2;
      return float2{two[0] * (scales[eight] * factors.x), two[1] * (scales[eight] * factors.y)};
    };
    const auto write = [&](Outgoing& staged, const uint32_t (&matrices)[4], int group, int column, int columns) {
      store_matrices_transposed(&staged[lane_index() / 8][lane_index() % 8], matrices);
      __syncwarp();
      const uint4 eight = staged[lane_index() % 4][lane_index() / 4];
      const int row = first_row() + group * 8 + lane_index() / 4;
      NinferBf16* out = static_cast<NinferBf16*>(op.out) + int64_t(row) * op.out_stride + part.first_column + column;
      if (row < op.rows && column < columns) *reinterpret_cast<uint4*>(out) = eight;
    };

    uint32_t matrices[4];
    if (op.epilogue == NINFER_STORE_FP32) {
      const int output = first_output + lane_index() / 4;
#pragma unroll
      for (int i = 0; i < 2 * kGroups; i++) {
        const int row = first_row() + i / 2 * 8 + lane_index() % 4 * 2 + i % 2;
        float* out = static_cast<float*>(op.out) + int64_t(row) * op.out_stride + part.first_column + output;
#pragma unroll
        for (int eight = 0; eight < 2 * kWarpTiles; eight++) {
          const float2 two = result(i / 2, eight);
          if (row < op.rows && output + 8 * eight < part.outputs) out[8 * eight] = i % 2 ? two.y : two.x;
        }
      }
    } else if (op.epilogue == NINFER_SWIGLU) {
#pragma unroll
      for (int group = 0; group < kGroups; group += 2) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
          const float2 gate = result(group + i / 2, i % 2 * 2), up = result(group + i / 2, i % 2 * 2 + 1);
          matrices[i] = make_pair(silu(gate.x) * up.x, silu(gate.y) * up.y);
        }
        const int own = lane_index() % 4;
        write(outgoing[group / 2 % 2], matrices, group + own / 2, first_output / 2 + own % 2 * 8, part.outputs / 2);
      }
    } else {
#pragma unroll
      for (int group = 0; group < kGroups; group++) {
#pragma unroll
        for (int i = 0; i < 4; i++) matrices[i] = make_pair(result(group, i).x, result(group, i).y);
        write(outgoing[group % 2], matrices, group, first_output + lane_index() % 4 * 8, part.outputs);
      }
    }
  }

  const Launch& launch_;
  const Work& work_;
  Control& control_;
  Ring<kGroups> ring_;
  int band_;
  int crew_;
};

template <int kGroups>
__global__ void __launch_bounds__(kThreads, 1) multiply_bands(const __grid_constant__ Launch launch) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) uint8_t shared[];
  let_next_kernel_start();
  uint8_t* memory = in_register(shared);
  auto& control = *reinterpret_cast<Control*>(memory + launch.stages * launch.stage_bytes);
  // The shuffle tells the compiler that warps do not diverge.
  const int warp = __shfl_sync(kAllLanes, warp_index(), 0), helper = warp - kMultiplyingWarps;
  if (lane_index() == 0) {
    if (warp < launch.stages) control.stages[warp].init(2);
    if (helper == 0) control.norm_ready.init(kNormWarps * kWarp);
    fence_async_proxy();
  }
  __syncthreads();

  Band<kGroups> band(launch, memory, control);
  if (helper < 0) {
    warpgroup::take_registers<232>();
    band.multiply(warp);
  } else {
    warpgroup::give_up_registers<40>();
    if (helper == 0 && lane_index() == 0) band.fetch_weights();
    if (helper == 1 && lane_index() == 0) band.fetch_x();
    if (helper >= kWarpgroupWarps - kNormWarps) band.finish_norm();
  }
#endif
}

}  // namespace ninfer::cuda::banded
