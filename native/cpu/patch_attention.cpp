// out = softmax(q * K^T / sqrt(head_size)) * V within each picture, after rotating queries and keys.
//
// Bound:    arithmetic.
// Mapping:  a thread takes a tile of one head's queries, one to a lane, through the keys of their picture.
// Layout:   scratch has the rotated keys and then the values, each in FP32 as [picture, head, patch, dimension]. A
//           picture's patches are padded with zeros to the multiple that add_products needs.
#include "../common/patches.h"
#include "kernels.h"
#include "softmax.h"

namespace ninfer::cpu::NINFER_ISA {
namespace {

class PatchAttention {
 public:
  static constexpr int kVectors = 3, kTileQueries = kVectors * kLanes;

  PatchAttention(const NinferPatchAttention& op, void* scratch)
      : op_(op),
        size_(op.head_size),
        patches_(patches_per_picture(op.grid)),
        turns_(static_cast<Turns*>(scratch)),
        keys_(reinterpret_cast<float*>(turns_ + longer_side(op))),
        values_(keys_ + key_floats(op)) {}

  static int64_t scratch_bytes(const NinferPatchAttention& op) {
    return longer_side(op) * sizeof(Turns) + 2 * key_floats(op) * sizeof(float);
  }

  static int longer_side(const NinferPatchAttention& op) { return std::max(op.grid.rows, op.grid.columns); }

  void find_turns(int distance) const {
    for (int j = 0; j < size_ / 4; j++) {
      turns_[distance].cosines[j] = std::cos(float(distance) * op_.frequencies[j]);
      turns_[distance].sines[j] = std::sin(float(distance) * op_.frequencies[j]);
    }
  }

  void widen(int patch) const {
    const int picture = patch / patches_, index = patch % patches_;
    for (int head = 0; head < op_.heads; head++) {
      const int64_t at = start_of(picture, head) + index * size_;
      rotate(projected(patch, kKeys, head), patch, keys_ + at);
      std::transform(projected(patch, kValues, head), projected(patch, kValues, head) + size_, values_ + at, to_float);
      if (index == patches_ - 1) std::fill(keys_ + at + size_, keys_ + start_of(picture, head + 1), 0.f);
    }
  }

  void attend(int picture, int head, int first_query) const {
    const int first_patch = picture * patches_ + first_query, count = std::min(kTileQueries, patches_ - first_query);
    Floats queries[kLargestSize][kVectors] = {}, weighted[kLargestSize][kVectors] = {};
    const float scale = 1.f / std::sqrt(float(size_));
    for (int q = 0; q < count; q++) {
      float query[kLargestSize];
      rotate(projected(first_patch + q, kQueries, head), first_patch + q, query);
      for (int i = 0; i < size_; i++) queries[i][q / kLanes][q % kLanes] = query[i] * scale;
    }

    Floats largest[kVectors], total[kVectors] = {};
    std::fill_n(largest, kVectors, splat(kNoScore));
    for (int first = 0; first < patches_; first += kStepKeys) {
      const int keys = std::min(kStepKeys, patches_ - first);
      const int64_t at = start_of(picture, head) + first * size_;
      Floats scores[kStepKeys][kVectors] = {};
      add_products(keys_ + at, size_, 1, queries, size_, scores, keys);
      for (int v = 0; v < kVectors; v++) {
        Floats highest = largest[v];
        for (int k = 0; k < keys; k++) highest = max(highest, scores[k][v]);
        const Floats fade = exp(largest[v] - highest);
        largest[v] = highest;
        total[v] *= fade;
        for (int i = 0; i < size_; i++) weighted[i][v] *= fade;
        for (int k = 0; k < keys; k++) total[v] += scores[k][v] = exp(scores[k][v] - highest);
      }
      add_products(values_ + at, 1, size_, scores, keys, weighted, size_);
    }

    for (int q = 0; q < count; q++) {
      NinferBf16* out = op_.out + (int64_t(first_patch + q) * op_.heads + head) * size_;
      const int v = q / kLanes, lane = q % kLanes;
      for (int i = 0; i < size_; i++) out[i] = to_bf16(weighted[i][v][lane] / total[v][lane]);
    }
  }

 private:
  static constexpr int kLargestSize = 72, kStepKeys = 64;
  enum Role { kQueries, kKeys, kValues };

  // For one distance from the picture's edge, on either axis.
  struct Turns {
    float cosines[kLargestSize / 4], sines[kLargestSize / 4];
  };

  static int64_t head_floats(const NinferPatchAttention& op) {
    return int64_t(round_up(patches_per_picture(op.grid), 8)) * op.head_size;
  }
  static int64_t key_floats(const NinferPatchAttention& op) { return head_floats(op) * op.heads * op.grid.pictures; }
  int64_t start_of(int64_t picture, int head) const { return (picture * op_.heads + head) * head_floats(op_); }

  const NinferBf16* projected(int64_t patch, Role role, int head) const {
    return op_.projected + ((patch * 3 + role) * op_.heads + head) * size_;
  }

  void rotate(const NinferBf16* source, int patch, float* target) const {
    const PatchPlace place = place_of(op_.grid, patch);
    const int pairs = size_ / 4, half = size_ / 2;
    for (const int distance : {place.row, place.column}) {
      const Turns& turns = turns_[distance];
      for (int j = 0; j < pairs; j++) {
        const float low = to_float(source[j]), high = to_float(source[j + half]);
        target[j] = low * turns.cosines[j] - high * turns.sines[j];
        target[j + half] = high * turns.cosines[j] + low * turns.sines[j];
      }
      source += pairs, target += pairs;
    }
  }

  const NinferPatchAttention op_;
  const int size_, patches_;
  Turns* const turns_;
  float *const keys_, *const values_;
};

}  // namespace

int64_t scratch_bytes(const NinferPatchAttention& op, int) { return PatchAttention::scratch_bytes(op); }

void run(const NinferPatchAttention& op, Context context) {
  const PatchAttention attention(op, context.scratch);
  context.pool.for_each(PatchAttention::longer_side(op), [&](int distance) { attention.find_turns(distance); });
  context.pool.for_each(patch_count(op.grid), [&](int patch) { attention.widen(patch); });
  const int tiles = ceil_div(patches_per_picture(op.grid), PatchAttention::kTileQueries);
  context.pool.for_each(op.grid.pictures * op.heads * tiles, [&](int index) {
    attention.attend(index / tiles / op.heads, index / tiles % op.heads, index % tiles * PatchAttention::kTileQueries);
  });
}

}  // namespace ninfer::cpu::NINFER_ISA
