// Where the rows of a vision tower lie in their pictures. See ninfer_vision.h.
#pragma once

#include "arithmetic.h"

namespace ninfer {

struct PatchPlace {
  int picture, row, column;
};

NINFER_SHARED int patches_per_picture(const NinferGrid& grid) { return grid.rows * grid.columns; }
NINFER_SHARED int patch_count(const NinferGrid& grid) { return grid.pictures * patches_per_picture(grid); }

NINFER_SHARED PatchPlace place_of(const NinferGrid& grid, int patch) {
  constexpr int kSide = NINFER_PATCH_BLOCK;
  const int index = patch % patches_per_picture(grid), block = index / (kSide * kSide), across = grid.columns / kSide;
  return {patch / patches_per_picture(grid), block / across * kSide + index / kSide % kSide,
          block % across * kSide + index % kSide};
}

// The two entries on one axis of NinferPatches.places that a patch lies between.
struct Neighbours {
  NINFER_SHARED Neighbours(int64_t index, int count, int side)
      : low(index * (side - 1) / (count - 1)),
        high(low + (low < side - 1)),
        share(float(index * (side - 1) % (count - 1)) / float(count - 1)) {}

  int64_t low, high;
  float share;  // of the higher
};

}  // namespace ninfer
