// Log-probabilities of the tokens that were drawn, and of the likeliest. A thread takes a row.
#include <algorithm>
#include <ranges>

#include "../common/lanes.h"
#include "kernels.h"

namespace ninfer::cpu::NINFER_ISA {

void run(const NinferFindOdds& op, Context context) {
  const int width = logit_rows(op.draws.batch);
  context.pool.for_each(op.draws.batch.sequence_count * width, [&](int row) {
    const OddsRequest request = odds_request(op, row / width, row % width);
    if (!request.out) return;
    const auto logit = [&](int token) { return comparable(request.logits[token]); };
    const auto tokens = std::views::iota(0, op.draws.columns);

    const float highest = logit(std::ranges::max(tokens, {}, logit));
    double total = 0;
    for (const int token : tokens) total += std::exp(logit(token) - highest);
    const auto logprob = [&, log_total = float(std::log(total))](int token) {
      return logit(token) - highest - log_total;
    };

    request.out->drawn = logprob(request.token);
    const std::span best(request.out->tokens, request.count);
    std::ranges::partial_sort_copy(tokens, best,
                                   [&](int a, int b) { return logit(a) != logit(b) ? logit(a) > logit(b) : a < b; });
    std::ranges::transform(best, request.out->logprobs, logprob);
  });
}

}  // namespace ninfer::cpu::NINFER_ISA
