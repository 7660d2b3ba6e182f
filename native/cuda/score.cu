// Log-probabilities of given tokens, and the divergence between two models' predictions.
//
// Bound:   L2, which holds a row between its passes.
// Mapping: a block for each row.
#include "draws.cuh"
#include "ptx.cuh"

namespace ninfer::cuda {
namespace {

constexpr int kThreads = 1024;

// Made by the whole block.
class Prediction {
 public:
  __device__ Prediction(const float* logits, int count) : logits_(logits) {
    Rank rank = 0;
    for (int token = threadIdx.x; token < count; token += kThreads) rank = max(rank, rank_of(logit(token), token));
    best = index_of(block_max<kThreads>(rank));
    highest_ = logit(best);
    float total = 0;
    for (int token = threadIdx.x; token < count; token += kThreads) total += expf(logit(token) - highest_);
    log_total_ = logf(block_sum<kThreads>(total));
  }

  __device__ float logprob(int token) const { return logit(token) - highest_ - log_total_; }

  int best;

 private:
  __device__ float logit(int token) const { return comparable(logits_[token]); }

  const float* logits_;
  float highest_;
  float log_total_;
};

__global__ void __launch_bounds__(kThreads) score_rows(NinferScore op) {
  begin_kernel();
  const int64_t first = int64_t(blockIdx.x) * op.logits_stride;
  const int wanted = op.tokens[blockIdx.x];
  const Prediction own(op.logits + first, op.token_count);
  NinferTokenScore score{own.logprob(wanted), own.best};
  if (op.reference_logits) {
    const Prediction reference(op.reference_logits + first, op.token_count);
    float divergence = 0;
    for (int token = threadIdx.x; token < op.token_count; token += kThreads) {
      const float logprob = reference.logprob(token);
      divergence += expf(logprob) * (logprob - own.logprob(token));
    }
    score = {score.logprob, score.best, reference.logprob(wanted), reference.best, block_sum<kThreads>(divergence)};
  }
  if (threadIdx.x == 0) op.scores[blockIdx.x] = score;
}

}  // namespace

Task plan(Gpu& gpu, const NinferScore& op) {
  const Kernel kernel(gpu, score_rows, kThreads);
  return {0, [=](void*) { kernel(op.rows, op); }};
}

}  // namespace ninfer::cuda
