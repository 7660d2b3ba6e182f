// Draws each sequence's next token, for any top-k, without sorting.
//
// Bound:   latency.
// Mapping: the whole chip finds the best logit of each slice of 256 tokens. One block for each sequence then narrows a
//          cut on the distance from the very best, by radix selection, and looks only into slices whose best is within
//          it: the k-th best slice bounds the k-th best token, so top-k reads k slices.
// Promise: weights are added as integers, so the order of the additions cannot change a token.
#include "gpu.cuh"
#include "numeric.cuh"
#include "ptx.cuh"

namespace ninfer::cuda {
namespace {

constexpr int kSliceTokens = 256;
constexpr int kSurveyThreads = 256;
constexpr int kThreads = 1024;
constexpr int kDigitBits = 11;
constexpr int kBins = 1 << kDigitBits;
constexpr float kLargestLogit = 1e30f;

using Weight = unsigned long long;

// A distance below the best logit, in fixed point. It saturates at 64, where a token is 10^28 times less likely.
__device__ uint32_t key_of(float distance) { return __float2uint_rz(distance * 0x1p26f); }
__device__ Weight mass_of(uint32_t key) { return __float2ull_rn(__expf(float(key) * -0x1p-26f) * 0x1p40f); }

// One sequence's logits, with the penalties.
struct Logits {
  NinferLane lane;
  const float* values;
  const int32_t* counts;  // null when there are no penalties

  __device__ Logits(const NinferSample& op, int index, int slot)
      : lane(op.lanes[slot]), values(op.logits + int64_t(index) * op.logits_stride) {
    counts = lane.presence_penalty != 0 || lane.frequency_penalty != 0 ? op.counts + int64_t(slot) * op.token_count
                                                                       : nullptr;
  }

  // NaN becomes the lowest value.
  __device__ float operator[](int token) const {
    return fminf(fmaxf(penalised(values[token], counts ? counts[token] : 0, lane), -kLargestLogit), kLargestLogit);
  }
};

__global__ void __launch_bounds__(kSurveyThreads) find_slice_bests(NinferSample op, float* bests, int slices) {
  begin_kernel();
  const NinferSequence sequence = op.batch.sequences[blockIdx.y];
  const int slice = blockIdx.x * (kSurveyThreads / kWarp) + warp_index();
  if (sequence.rows == 0 || slice >= slices) return;
  const Logits logits(op, blockIdx.y, sequence.slot);
  float best = -kLargestLogit;
#pragma unroll
  for (int i = 0; i < kSliceTokens; i += kWarp) {
    best = fmaxf(best, logits[min(slice * kSliceTokens + i + lane_index(), op.token_count - 1)]);
  }
  best = warp_max(best);
  if (lane_index() == 0) bests[blockIdx.y * slices + slice] = best;
}

// In two halves, because a 64-bit addition in shared memory is a retry loop, which crawls when many tokens tie.
__device__ void add_atomically(Weight& sum, Weight weight) {
  uint32_t* halves = reinterpret_cast<uint32_t*>(&sum);
  const uint32_t low = uint32_t(weight), carry = atomicAdd(&halves[0], low) > ~low;
  if (const uint32_t high = uint32_t(weight >> 32) + carry) atomicAdd(&halves[1], high);
}

// The block's collective operations. Every thread calls each, and gets the same result.
struct Collective {
  Weight bins[kBins];
  Weight by_warp[kThreads / kWarp];
  Weight weight_before;
  uint32_t digit;

  __device__ Weight largest(Weight value) {
    value = warp_max(value);
    if (lane_index() == 0) by_warp[warp_index()] = value;
    __syncthreads();
    value = warp_max(by_warp[lane_index()]);
    __syncthreads();
    return value;
  }

  // The lowest key at which the weights, summed from key 0, reach wanted(their total), or `cut` if they never do.
  // for_each_key(add) calls add(key) for every candidate.
  template <class ForEachKey, class WeightOf, class Wanted>
  __device__ uint32_t select(uint32_t cut, ForEachKey for_each_key, WeightOf weight_of, Wanted wanted) {
    uint32_t found = 0;
    Weight left = 0;
    for (int known_bits = 0; known_bits < 32; known_bits += kDigitBits) {
      bins[2 * threadIdx.x] = bins[2 * threadIdx.x + 1] = 0;
      __syncthreads();
      for_each_key([&](uint32_t key) {
        if (key > cut || __clz(key ^ found) < known_bits) return;
        add_atomically(bins[key << known_bits >> (32 - kDigitBits)], weight_of(key));
      });
      __syncthreads();

      const Weight first = bins[2 * threadIdx.x], both = first + bins[2 * threadIdx.x + 1];
      const Weight in_warp = warp_running_sum(both);
      if (lane_index() == kWarp - 1) by_warp[warp_index()] = in_warp;
      __syncthreads();
      const Weight warp_total = by_warp[lane_index()];
      const Weight before = warp_sum(lane_index() < warp_index() ? warp_total : 0) + in_warp - both;
      if (known_bits == 0) {
        const Weight total = warp_sum(warp_total);
        left = max(wanted(total), Weight(1));
        if (left > total) {
          __syncthreads();
          return cut;
        }
      }
      if (before < left && left <= before + both) {
        const bool second = left > before + first;
        digit = 2 * threadIdx.x + second;
        weight_before = second ? before + first : before;
      }
      __syncthreads();
      found |= digit << (32 - kDigitBits) >> known_bits;
      left -= weight_before;
    }
    return found;
  }
};

// Orders as (score, lowest token) does.
__device__ Weight rank(float score, int token) {
  const uint32_t bits = __float_as_uint(score);
  return Weight(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | uint32_t(~token);
}

__device__ int draw(const Logits& logits, int token_count, const float* bests, int slices) {
  extern __shared__ int live_slices[];
  __shared__ Collective block;
  __shared__ int live_count;
  const NinferLane& lane = logits.lane;
  const bool greedy = lane.temperature <= 0;

  Weight winner = 0;
  for (int slice = threadIdx.x; slice < slices; slice += kThreads) winner = max(winner, rank(bests[slice], slice));
  if (threadIdx.x == 0) live_count = 0;
  const float best = bests[~uint32_t(block.largest(winner))];
  const auto distance = [&](float logit) {
    return logit == best ? 0 : greedy ? INFINITY : (best - logit) / lane.temperature;
  };

  const auto one_each = [](uint32_t) { return Weight(1); };
  const auto top_k = [&](Weight) { return Weight(lane.top_k); };
  const bool limited = !greedy && lane.top_k > 0;
  uint32_t cut = UINT32_MAX - 1;
  const auto for_each_slice_key = [&](auto add) {
    for (int slice = threadIdx.x; slice < slices; slice += kThreads) add(key_of(distance(bests[slice])));
  };
  if (limited) cut = block.select(cut, for_each_slice_key, one_each, top_k);

  for (int slice = threadIdx.x; slice < slices; slice += kThreads) {
    if (key_of(distance(bests[slice])) <= cut) live_slices[atomicAdd(&live_count, 1)] = slice;
  }
  __syncthreads();
  const auto for_each_token = [&](auto visit) {
#pragma unroll 4
    for (int i = threadIdx.x; i < live_count * kSliceTokens; i += kThreads) {
      const int token = live_slices[i / kSliceTokens] * kSliceTokens + i % kSliceTokens;
      if (token < token_count) visit(token, distance(logits[token]));
    }
  };
  const auto for_each_token_key = [&](auto add) { for_each_token([&](int, float below) { add(key_of(below)); }); };
  if (limited) cut = block.select(cut, for_each_token_key, one_each, top_k);
  if (!greedy && lane.top_p < 1) {
    const auto share = [&](Weight total) { return Weight(ceil(double(total) * lane.top_p)); };
    cut = block.select(cut, for_each_token_key, [](uint32_t key) { return mass_of(key); }, share);
  }
  if (lane.min_p > 0) cut = min(cut, key_of(-logf(lane.min_p)));

  winner = 0;
  for_each_token([&](int token, float below) {
    if (key_of(below) > cut) return;
    winner = max(winner, rank(greedy ? 0 : gumbel_noise(lane.seed, lane.known, token) - below, token));
  });
  return ~uint32_t(block.largest(winner));
}

__global__ void __launch_bounds__(kThreads, 1) sample_and_advance(NinferSample op, const float* bests, int slices) {
  begin_kernel();
  const NinferSequence sequence = op.batch.sequences[blockIdx.x];
  if (sequence.rows == 0) return;
  const int64_t slot = sequence.slot;
  const Logits logits(op, blockIdx.x, slot);
  const int processed = logits.lane.processed + sequence.rows;
  const bool due = processed == logits.lane.known;
  const int token = due ? draw(logits, op.token_count, bests + blockIdx.x * slices, slices) : 0;
  __syncthreads();  // every thread has read the lane
  if (threadIdx.x != 0) return;
  op.lanes[slot].processed = processed;
  if (!due) return;
  op.lanes[slot].known = processed + 1;
  op.histories[slot * op.history_stride + processed] = token;
  op.outputs[slot * NINFER_OUTPUT_RING + processed % NINFER_OUTPUT_RING] = token;
  atomicAdd(&op.counts[slot * op.token_count + token], 1);
}

}  // namespace

Task plan(Gpu& gpu, const NinferSample& op) {
  const int slices = ceil_div(op.token_count, kSliceTokens), sequences = op.batch.sequence_count;
  const Kernel survey(gpu, find_slice_bests, kSurveyThreads);
  const Kernel sample(gpu, sample_and_advance, kThreads, slices * sizeof(int));
  return {int64_t(sequences * slices * sizeof(float)), [=, &gpu](void* scratch) {
            float* bests = static_cast<float*>(scratch);
            survey(dim3(ceil_div(slices, kSurveyThreads / kWarp), sequences), op, bests, slices);
            sample(sequences, op, bests, slices);
            gpu.fence();
          }};
}

}  // namespace ninfer::cuda
