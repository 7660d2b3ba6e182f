// What the kernels of NinferExperts hand to each other.
//
// Pairs (see ninfer_experts.h) are sorted by expert and cut into *bundles*. A block multiplies one bundle by some rows
// of its expert.
#pragma once

#include <optional>

#include "gpu.cuh"
#include "matrix.cuh"
#include "ptx.cuh"

namespace ninfer::cuda {

struct alignas(16) Bundle {
  int64_t distance;  // from the matrices that the op names to this expert's, in bytes
  int first;         // in `sorted`
  int16_t count;     // 0 past the last bundle, and where the device does not compute the expert
  bool shared;
};

// Where a pair's result comes from, unless it is the number of a miss that the host computes.
enum Source { kFromDevice = -1, kFromNowhere = -2 };

struct Routing {
  int* experts;           // [pairs]; -1 for padding
  int* sources;           // [pairs], if the op has places
  float* weights;         // [pairs]
  float* factors;         // [rows]: what finishes the norm
  int* sorted;            // [pairs]
  Bundle* bundles;        // [most_bundles]
  uint64_t* fetch_start;  // if the op has a plea: when the device was told to read misses itself, or 0
  int most_bundles;
  int bundle_pairs;
};

// Gate and up, or down, of the routed experts or of the shared one.
struct Side {
  MatrixLayout layout;
  int format;
  int outputs;
  int inputs;

  explicit Side(const NinferMatrix& matrix)
      : layout(matrix), format(matrix.format), outputs(matrix.outputs), inputs(matrix.inputs) {}
};

// One of the two grouped matmuls.
struct Projection {
  Side routed, shared;
  bool gated;          // x has a row for each row of the batch, and not for each pair; the epilogue is SwiGLU
  uint32_t row_share;  // just over 2^32 / the pairs of a row, which spares a division
  int x_stride;
  int out_stride;
  const NinferBf16* x;  // [rows or pairs, x_stride]
  NinferBf16* out;      // [pairs, out_stride]
  Routing routing;

  __device__ int x_row(int pair) const { return gated ? __umulhi(pair, row_share) : pair; }

  // The opening of a kernel. The first matmul lets the second start only once the routing is done, so that the second
  // can fetch its weights early.
  __device__ __forceinline__ Bundle begin(int index) const {
    if (gated) wait_for_inputs();
    let_next_kernel_start();
    const Bundle loaded = routing.bundles[index];
    // The shuffles tell the compiler that warps do not diverge.
    return {loaded.distance, loaded.first, int16_t(__shfl_sync(kAllLanes, loaded.count, 0)),
            bool(__shfl_sync(kAllLanes, loaded.shared, 0))};
  }
};

using Projector = std::function<void(const Projection&)>;

// Fills in a Routing, and settles the misses with the host.
std::function<void(const Routing&)> plan_routing(Gpu& gpu, const NinferExperts& op);
// For bundles of 32 or 64 pairs.
Projector plan_by_panels(Gpu& gpu, const Projection& shapes, int bundle_pairs);
// For bundles of 8, if a row of x is not too wide for shared memory.
std::optional<Projector> plan_by_strips(Gpu& gpu, const Projection& shapes);

}  // namespace ninfer::cuda
