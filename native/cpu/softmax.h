// Attention's running softmax over pages of keys and values, in two mappings to the lanes.
//
// Promise:  both add up their terms in the same order, so a query's result does not depend on which one it gets.
#pragma once

#include <algorithm>
#include <numeric>

#include "kv_block.h"
#include "rotation.h"

namespace ninfer::cpu::NINFER_ISA {

constexpr int kPageTokens = NINFER_PAGE_TOKENS;
constexpr int kPageBlocks = kPageTokens / NINFER_BLOCK_TOKENS;
constexpr float kNoScore = -0x1p127f;  // finite, so that the difference of two is not NaN

// One query's attention over some of its pages.
struct Part {
  float largest_score = kNoScore;
  float total_weight = 0;
  float weighted_values[kLargestHead] = {};
};

// The positions of the keys that a query sees.
struct Reach {
  int first, last;
};

// One KV head's part of a page.
struct Page {
  KvBlock keys, values;
};

// sums[i] += the sum over k of a[i * i_stride + k * k_stride] * b[k]: both of attention's products.
template <int kVectors>
void add_products(const float* a, int i_stride, int k_stride, const Floats (*b)[kVectors], int depth,
                  Floats (*sums)[kVectors], int count) {
  constexpr int kRows = kVectors == 1 || kRegisters == 32 ? 8 : 4;
  for (int first = 0; first < count; first += kRows) {
    Floats tile[kRows][kVectors];
    for (int i = 0; i < kRows; i++) {
      for (int v = 0; v < kVectors; v++) tile[i][v] = sums[first + i][v];
    }
    for (int k = 0; k < depth; k++) {
      for (int i = 0; i < kRows; i++) {
        for (int v = 0; v < kVectors; v++) tile[i][v] += a[(first + i) * i_stride + k * k_stride] * b[k][v];
      }
    }
    for (int i = 0; i < kRows; i++) {
      for (int v = 0; v < kVectors; v++) sums[first + i][v] = tile[i][v];
    }
  }
}

// For up to kVectors * kLanes queries, one to a lane, so that it never looks across lanes.
template <int kVectors>
struct WideSoftmax {
  explicit WideSoftmax(int head_size) : size(head_size) { std::fill_n(largest, kVectors, splat(kNoScore)); }

  void set_query(int q, const float* query, Reach reach) {
    for (int i = 0; i < size; i++) queries[i][q / kLanes][q % kLanes] = query[i];
    first_seen[q / kLanes][q % kLanes] = reach.first;
    last_seen[q / kLanes][q % kLanes] = reach.last;
  }

  // Takes in `count` tokens of one page, from position `first` on.
  void add_page(const Page& page, int first, int count, const Page& /* next */) {
    alignas(Floats) float widened[kPageTokens * kLargestHead];
    Floats scores[kPageTokens][kVectors] = {};
    page.keys.read(first % kPageTokens, count, widened);
    std::fill(widened + count * size, widened + round_up(count, 8) * size, 0.f);
    add_products(widened, size, 1, queries, size, scores, count);
    for (int v = 0; v < kVectors; v++) {
      Floats highest = largest[v];
      for (int t = 0; t < count; t++) {
        const Ints seen = (first + t >= first_seen[v]) & (first + t <= last_seen[v]);
        scores[t][v] = seen ? scores[t][v] : splat(-INFINITY);
        highest = max(highest, scores[t][v]);
      }
      const Floats fade = exp(largest[v] - highest);
      largest[v] = highest;
      total[v] *= fade;
      for (int i = 0; i < size; i++) weighted[i][v] *= fade;
      for (int t = 0; t < count; t++) total[v] += scores[t][v] = exp(scores[t][v] - highest);
    }
    page.values.read(first % kPageTokens, count, widened);
    add_products(widened, 1, size, scores, count, weighted, size);
  }

  Part part(int q) const {
    const int v = q / kLanes, lane = q % kLanes;
    Part part{largest[v][lane], total[v][lane]};
    for (int i = 0; i < size; i++) part.weighted_values[i] = weighted[i][v][lane];
    return part;
  }

  int size;
  Ints first_seen[kVectors] = {}, last_seen[kVectors] = {};
  Floats queries[kLargestHead][kVectors] = {};
  Floats largest[kVectors];
  Floats total[kVectors] = {};
  Floats weighted[kLargestHead][kVectors] = {};
};

// For kQueries queries, too few to fill the lanes. Those hold tokens for the scores, and then a value's elements.
template <int kQueries>
struct NarrowSoftmax {
  explicit NarrowSoftmax(int head_size) : size(head_size) {}

  void set_query(int q, const float* query, Reach reach) {
    std::copy_n(query, size, queries[q]);
    reaches[q] = reach;
  }

  void add_page(const Page& page, int first, int count, const Page& next) {
    alignas(Floats) float widened[kPageTokens * kLargestHead];
    alignas(Floats) float scores[kQueries][kPageTokens];
    for (int t = 0; t < count; t += kLanes) {
      const int tokens = std::min(kLanes, count - t);
      page.keys.read(first % kPageTokens + t, tokens, widened);
      std::fill(widened + tokens * size, widened + kLanes * size, 0.f);
      Floats sums[kQueries] = {};
      for (int i = 0; i < size; i += kLanes) {
        // Pages are too short and scattered for the CPU to fetch ahead by itself. A little at a time never stalls.
        next.keys.prefetch(t * size + i * kLanes, kLanes * kLanes);
        next.values.prefetch(t * size + i * kLanes, kLanes * kLanes);
        add_scores(widened, i, sums);
      }
      const Ints positions = first + t + lane_numbers();
      for (int q = 0; q < kQueries; q++) {
        const Ints seen = (positions >= reaches[q].first) & (positions <= std::min(reaches[q].last, first + count - 1));
        store(scores[q] + t, seen ? sums[q] : splat(-INFINITY));
      }
    }
    for (int q = 0; q < kQueries; q++) weigh(scores[q], count, parts[q]);
    page.values.read(first % kPageTokens, count, widened);
    add_values(widened, scores, count);
  }

  Part part(int q) const { return parts[q]; }

  // Of kLanes keys, and as many of their elements from `first` on.
  [[gnu::flatten]] void add_scores(const float* keys, int first, Floats (&sums)[kQueries]) const {
    Floats square[kLanes];
    for (int t = 0; t < kLanes; t++) square[t] = load(keys + t * size + first);
    transpose(square);
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; i++) {
      for (int q = 0; q < kQueries; q++) sums[q] += queries[q][first + i] * square[i];
    }
  }

  // Turns the scores into weights, and fades what came before them.
  void weigh(float* scores, int count, Part& part) const {
    Floats highest_lanes = splat(part.largest_score);
    for (int t = 0; t < count; t += kLanes) highest_lanes = max(highest_lanes, load(scores + t));
    const float highest = max_lanes(highest_lanes), fade = exp(splat(part.largest_score - highest))[0];
    part.largest_score = highest;
    for (int i = 0; i < size; i++) part.weighted_values[i] *= fade;
    for (int t = 0; t < count; t += kLanes) store(scores + t, exp(load(scores + t) - highest));
    part.total_weight = std::accumulate(scores, scores + count, part.total_weight * fade);
  }

  void add_values(const float* values, const float (&weights)[kQueries][kPageTokens], int count) {
    constexpr int kVectors = kQueries * 4 < kRegisters ? 4 : 2;
    for (int first = 0; first < size; first += kVectors * kLanes) {
      Floats tile[kQueries][kVectors];
      for (int q = 0; q < kQueries; q++) {
        for (int v = 0; v < kVectors; v++) tile[q][v] = load(parts[q].weighted_values + first + v * kLanes);
      }
      for (int t = 0; t < count; t++) {
        for (int q = 0; q < kQueries; q++) {
          for (int v = 0; v < kVectors; v++) tile[q][v] += load(values + t * size + first + v * kLanes) * weights[q][t];
        }
      }
      for (int q = 0; q < kQueries; q++) {
        for (int v = 0; v < kVectors; v++) store(parts[q].weighted_values + first + v * kLanes, tile[q][v]);
      }
    }
  }

  int size;
  Reach reaches[kQueries];
  float queries[kQueries][kLargestHead];
  Part parts[kQueries];
};

}  // namespace ninfer::cpu::NINFER_ISA
