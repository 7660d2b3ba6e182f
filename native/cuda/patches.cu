// Pixels to rows of patches, and the table of places to the residual stream.
//
// Bound:   memory.
// Mapping: a block for each patch, and a thread for each 8 values at a time.
#include "../common/patches.h"
#include "gpu.cuh"
#include "numeric.cuh"
#include "ptx.cuh"

namespace ninfer::cuda {
namespace {

constexpr int kThreads = 192;

__device__ void cut_patch(const NinferPatches& op, PatchPlace place) {
  const int size = op.patch_size, count = 3 * op.frames * size * size;
  for (int index = threadIdx.x * 8; index < count; index += kThreads * 8) {
    const int x = index % size, y = index / size % size, plane = index / (size * size), channel = plane / op.frames;
    const int64_t frame = int64_t(place.picture) * op.given_frames + plane % op.given_frames;
    const int64_t line = (frame * op.grid.rows + place.row) * size + y;
    const uint8_t* pixels = op.pixels + ((line * op.grid.columns + place.column) * size + x) * 3 + channel;
    float values[8];
#pragma unroll
    for (int i = 0; i < 8; i++) values[i] = pixels[3 * i] * op.scale[channel] + op.offset[channel];
    store_narrowed(op.patches + int64_t(blockIdx.x) * count + index, values);
  }
}

__device__ void blend_places(const NinferPatches& op, PatchPlace place) {
  const Neighbours down(place.row, op.grid.rows, op.places_side), across(place.column, op.grid.columns, op.places_side);
  const auto blend = [](float low, float high, float share) { return low + (high - low) * share; };
  for (int column = threadIdx.x; column < op.width; column += kThreads) {
    const auto along = [&](int64_t row) {
      const float* entries = op.places + row * op.places_side * op.width + column;
      return blend(entries[across.low * op.width], entries[across.high * op.width], across.share);
    };
    op.residual[int64_t(blockIdx.x) * op.width + column] = blend(along(down.low), along(down.high), down.share);
  }
}

__global__ void __launch_bounds__(kThreads) open_patches(const __grid_constant__ NinferPatches op) {
  begin_kernel();
  const PatchPlace place = place_of(op.grid, blockIdx.x);
  cut_patch(op, place);
  blend_places(op, place);
}

}  // namespace

Task plan(Gpu& gpu, const NinferPatches& op) {
  const Kernel kernel(gpu, open_patches, kThreads);
  return {0, [=](void*) { kernel(patch_count(op.grid), op); }};
}

}  // namespace ninfer::cuda
