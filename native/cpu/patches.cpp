// Pixels to rows of patches, and the table of places to the residual stream.
//
// Mapping: a thread takes a patch.
#include "../common/patches.h"

#include "kernels.h"

namespace ninfer::cpu::NINFER_ISA {
namespace {

void cut_patch(const NinferPatches& op, PatchPlace place, NinferBf16* values) {
  const int64_t size = op.patch_size, line_bytes = op.grid.columns * size * 3;
  const int64_t frame_bytes = op.grid.rows * size * line_bytes;
  const uint8_t* corner = op.pixels + place.picture * frame_bytes * op.given_frames + place.row * size * line_bytes +
                          place.column * size * 3;
  for (int channel = 0; channel < 3; channel++) {
    const float scale = op.scale[channel], offset = op.offset[channel];
    for (int frame = 0; frame < op.frames; frame++) {
      for (int y = 0; y < size; y++, values += size) {
        const uint8_t* line = corner + frame % op.given_frames * frame_bytes + y * line_bytes + channel;
        for (int x = 0; x < size; x++) values[x] = to_bf16(line[3 * x] * scale + offset);
      }
    }
  }
}

void blend_places(const NinferPatches& op, PatchPlace place, float* residual) {
  const Neighbours down(place.row, op.grid.rows, op.places_side), across(place.column, op.grid.columns, op.places_side);
  const auto blend = [](Floats low, Floats high, float share) { return low + (high - low) * share; };
  for (int i = 0; i < op.width; i += kLanes) {
    const auto along = [&](int64_t row) {
      const float* entries = op.places + row * op.places_side * op.width + i;
      return blend(load(entries + across.low * op.width), load(entries + across.high * op.width), across.share);
    };
    store(residual + i, blend(along(down.low), along(down.high), down.share));
  }
}

}  // namespace

void run(const NinferPatches& op, Context context) {
  const int values = 3 * op.frames * op.patch_size * op.patch_size;
  context.pool.for_each(patch_count(op.grid), [&](int64_t patch) {
    const PatchPlace place = place_of(op.grid, patch);
    cut_patch(op, place, op.patches + patch * values);
    blend_places(op, place, op.residual + patch * op.width);
  });
}

}  // namespace ninfer::cpu::NINFER_ISA
