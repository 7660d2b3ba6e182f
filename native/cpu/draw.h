// From a row of logits to a token. See NinferDraws.
//
// Every filter keeps the scores above some cut, and top-k and top-p find theirs by bisection, so nothing is sorted and
// a flat distribution costs no more than a peaked one.
#pragma once

#include <algorithm>
#include <cfloat>

#include "../common/lanes.h"
#include "simd.h"

namespace ninfer::cpu::NINFER_ISA {

inline int padded_columns(const NinferDraws& draws) { return round_up(draws.columns, kLanes); }

inline int token_of(const int32_t* column_tokens, int column) { return column_tokens ? column_tokens[column] : column; }

// Writes the padded scores of a row of logits, with penalties that also count the lane's first `draft_count` drafts.
// NaN and unused columns get -inf.
inline void penalise_row(const NinferDraws& draws, int64_t row, int64_t slot, int draft_count, float* scores) {
  const NinferLane lane = draws.lanes[slot];
  const float* logits = draws.logits + row * draws.logits_stride;
  for (int column = 0; column < draws.columns; column++) {
    const int token = token_of(draws.column_tokens, column);
    float score = logits[column];
    if (token >= 0 && adjusts_logits(lane)) score = adjusted(score, draws, lane, slot, token, draft_count);
    scores[column] = token < 0 || std::isnan(score) ? -INFINITY : score;
  }
  std::fill(scores + draws.columns, scores + padded_columns(draws), -INFINITY);
}

// Whole vectors of scores, none of them NaN, and room for how much each one counts.
struct Candidates {
  float* scores;
  float* weights;
  int count;

  float largest_score() const {
    Floats largest = splat(-INFINITY);
    for (int i = 0; i < count; i += kLanes) largest = max(largest, load(scores + i));
    return max_lanes(largest);
  }

  float weight_from(float cut) const {
    const auto kept = [&](int i) { return load(scores + i) >= cut ? load(weights + i) : Floats{}; };
    Floats sums{};
    int i = 0;
    for (; i + 4 * kLanes <= count; i += 4 * kLanes) {  // so that few additions wait for each other
      sums += (kept(i) + kept(i + kLanes)) + (kept(i + 2 * kLanes) + kept(i + 3 * kLanes));
    }
    for (; i < count; i += kLanes) sums += kept(i);
    return sum_lanes(sums);
  }

  // The highest cut that keeps this much weight, of scores up to 0. The bits of negative floats rise as their values
  // fall.
  float cut_keeping(float weight) const {
    uint32_t low = std::bit_cast<uint32_t>(-0.f), high = std::bit_cast<uint32_t>(-INFINITY);
    while (low < high) {
      const uint32_t middle = low + (high - low) / 2;
      if (weight_from(std::bit_cast<float>(middle)) >= weight) {
        high = middle;
      } else {
        low = middle + 1;
      }
    }
    return std::bit_cast<float>(low);
  }
};

inline float lowest_kept_score(const Candidates& candidates, const NinferLane& lane) {
  const auto [scores, weights, count] = candidates;
  float cut = -INFINITY;
  if (lane.top_k > 0 && lane.top_k < count) {
    std::fill_n(weights, count, 1.f);
    cut = candidates.cut_keeping(lane.top_k);
  }
  if (lane.top_p < 1) {
    for (int i = 0; i < count; i += kLanes) store(weights + i, exp(load(scores + i)));
    cut = std::max(cut, candidates.cut_keeping(lane.top_p * candidates.weight_from(cut)));
  }
  return lane.min_p > 0 ? std::max(cut, std::log(lane.min_p)) : cut;
}

// Overwrites the scores.
inline int draw_token(const Candidates& candidates, const int32_t* column_tokens, const NinferLane& lane,
                      int position) {
  float* scores = candidates.scores;
  const float largest = candidates.largest_score();
  int winner = std::find(scores, scores + candidates.count, largest) - scores;
  while (token_of(column_tokens, winner) < 0) winner++;  // only if every score is -inf
  if (lane.temperature == 0 || std::isinf(largest)) return token_of(column_tokens, winner);

  for (int i = 0; i < candidates.count; i += kLanes) store(scores + i, (load(scores + i) - largest) / lane.temperature);
  const float cut = std::max(lowest_kept_score(candidates, lane), -FLT_MAX);
  float best = -INFINITY;
  for (int column = 0; column < candidates.count; column++) {
    if (!(scores[column] >= cut)) continue;
    const float noisy = scores[column] + gumbel_noise(lane.seed, position, token_of(column_tokens, column));
    if (noisy > best) {
      best = noisy;
      winner = column;
    }
  }
  return token_of(column_tokens, winner);
}

}  // namespace ninfer::cpu::NINFER_ISA
