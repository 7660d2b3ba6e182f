// Log-probabilities of given tokens, and the divergence between two models' predictions.
//
// Bound:   the exponentials, which are little beside the head's matmul.
// Mapping: a thread for each row.
#include <algorithm>

#include "kernels.h"

namespace ninfer::cpu::NINFER_ISA {
namespace {

class Prediction {
 public:
  Prediction(const float* logits, int count) : logits_(logits) {
    best_ = std::ranges::max_element(logits, logits + count, {}, comparable) - logits;
    double total = 0;
    for (int token = 0; token < count; token++) total += std::exp(below_best(token));
    log_total_ = std::log(total);
  }

  int best() const { return best_; }
  float logprob(int token) const { return below_best(token) - log_total_; }

 private:
  float below_best(int token) const { return comparable(logits_[token]) - comparable(logits_[best_]); }

  const float* logits_;
  int best_;
  float log_total_;
};

}  // namespace

void run(const NinferScore& op, Context context) {
  context.pool.for_each(op.rows, [&](int row) {
    const int64_t first = int64_t(row) * op.logits_stride;
    const Prediction own(op.logits + first, op.token_count);
    NinferTokenScore& score = op.scores[row] = {own.logprob(op.tokens[row]), own.best(), 0, 0, 0};
    if (!op.reference_logits) return;

    const Prediction reference(op.reference_logits + first, op.token_count);
    double divergence = 0;
    for (int token = 0; token < op.token_count; token++) {
      const float logprob = reference.logprob(token);
      divergence += std::exp(logprob) * (logprob - own.logprob(token));
    }
    score = {score.logprob, score.best, reference.logprob(op.tokens[row]), reference.best(), float(divergence)};
  });
}

}  // namespace ninfer::cpu::NINFER_ISA
