// What the kernels of NinferExperts hand to each other.
//
// A *pair* is a row with one of its experts: number row * (chosen + 1) + rank, where the last rank is the shared
// expert. Pairs are sorted by expert and cut into *bundles*, each of which a block multiplies by one panel of the
// expert.
#pragma once

#include "gpu.cuh"
#include "numeric.cuh"

namespace ninfer::cuda {

struct Bundle {
  int expert;  // expert_count for the shared one
  int first;   // in `sorted`
  int count;   // 0 past the last bundle
};

struct Routing {
  int* experts;     // [pairs]; -1 for padding
  float* weights;   // [pairs]
  float* factors;   // [rows]: what finishes the norm
  int* sorted;      // [pairs]
  Bundle* bundles;  // [most_bundles]
  int most_bundles;
  int bundle_pairs;
};

// Fills in a Routing.
std::function<void(const Routing&)> plan_routing(Gpu& gpu, const NinferExperts& op);

}  // namespace ninfer::cuda
