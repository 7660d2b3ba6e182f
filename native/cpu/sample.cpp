// Draws each finished sequence's next token.
//
// Mapping:  a thread takes a sequence. Every filter keeps the scores above some cut, and top-k and top-p find theirs
//           by bisection, so nothing is sorted and a flat distribution costs no more than a peaked one.
// Layout:   a sequence's scores and weights in scratch, padded to whole vectors.
#include <algorithm>

#include "kernels.h"

namespace ninfer::cpu::NINFER_ISA {
namespace {

int padded_count(const NinferSample& op) { return round_up(op.token_count, kLanes); }

// The tokens' scores, which are at most 0, and how much each token counts.
struct Candidates {
  float* scores;
  float* weights;
  int count;

  float weight_from(float cut) const {
    Floats sums{};
    for (int i = 0; i < count; i += kLanes) sums += load(scores + i) >= cut ? load(weights + i) : Floats{};
    return sum_lanes(sums);
  }

  // The highest cut that keeps this much weight. The bits of negative floats rise as their values fall.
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

float lowest_kept_score(const Candidates& candidates, const NinferLane& lane) {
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

int draw(const NinferSample& op, const float* logits, const int32_t* counts, const NinferLane lane, float* scratch) {
  const Candidates candidates{scratch, scratch + padded_count(op), padded_count(op)};
  float* scores = candidates.scores;
  for (int token = 0; token < op.token_count; token++) {
    const float logit = penalised(logits[token], counts[token], lane);
    scores[token] = std::isnan(logit) ? -INFINITY : logit;
  }
  std::fill(scores + op.token_count, scores + candidates.count, -INFINITY);

  int winner = std::max_element(scores, scores + op.token_count) - scores;
  const float largest = scores[winner];
  if (lane.temperature == 0 || std::isinf(largest)) return winner;

  for (int i = 0; i < candidates.count; i += kLanes) store(scores + i, (load(scores + i) - largest) / lane.temperature);
  const float cut = lowest_kept_score(candidates, lane);
  float best = -INFINITY;
  for (int token = 0; token < op.token_count; token++) {
    if (scores[token] < cut) continue;
    const float noisy = scores[token] + gumbel_noise(lane.seed, lane.known, token);
    if (noisy > best) {
      best = noisy;
      winner = token;
    }
  }
  return winner;
}

}  // namespace

int64_t scratch_bytes(const NinferSample& op, int) {
  return 2 * sizeof(float) * op.batch.sequence_count * padded_count(op);
}

void run(const NinferSample& op, Context context) {
  context.pool.for_each(op.batch.sequence_count, [&](int64_t index) {
    const NinferSequence& sequence = op.batch.sequences[index];
    if (sequence.rows == 0) return;
    const int64_t slot = sequence.slot;
    NinferLane& lane = op.lanes[slot];
    lane.processed += sequence.rows;
    if (lane.processed < lane.known) return;

    int32_t* counts = op.counts + slot * op.token_count;
    float* scratch = static_cast<float*>(context.scratch) + 2 * index * padded_count(op);
    const int token = draw(op, op.logits + index * op.logits_stride, counts, lane, scratch);
    op.histories[slot * op.history_stride + lane.known] = token;
    op.outputs[slot * NINFER_OUTPUT_RING + lane.known % NINFER_OUTPUT_RING] = token;
    counts[token]++;
    lane.known++;
  });
}

}  // namespace ninfer::cpu::NINFER_ISA
