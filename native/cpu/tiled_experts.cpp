// Offloaded experts, computed from the GPU's layout.
//
// Bound:    memory, and for one expert the time that the threads take to start and to meet.
// Mapping:  the bands of all the jobs' gate_up are cut into ever smaller portions, and so are those of down, so threads
//           end together even if only some of them share a core. The pool is started once. A thread takes portions of
//           gate_up until none is left, and fetches its first of down while it waits for those that are still running.
// Layout:   hidden values are BF16 in scratch, a row for each of the jobs' pairs in turn.
// Promise:  one thread sums a whole band, so a row depends neither on the other rows nor on the threads.
#include <atomic>
#include <thread>

#include "expert_jobs.h"
#include "tiled_product.h"

namespace ninfer::cpu::NINFER_ISA {
namespace tiled {
namespace {

constexpr int kMostRounds = 6;
constexpr int kLeastBands = 2;          // of gate_up in a portion, on average
constexpr int kEarlyBytes = 256 << 10;  // of down, which any L2 cache holds
constexpr int kSlicesAtOnce = 16;

// Of one band, in multiplications for each weight. Decoding is worth about three.
int64_t band_cost(const ExpertJob& job) { return job.pairs.size() + 3 * ceil_div(job.pairs.size(), kMostRows); }

// One of the two matrices of every job.
struct Stage {
  Stage(std::span<const ExpertJob> jobs, NinferMatrix NinferExpert::* which)
      : jobs(jobs), which(which), layout(jobs[0].expert.*which), kernels(kernels_for((jobs[0].expert.*which).format)) {
    for (const ExpertJob& job : jobs) cost += band_cost(job) * layout.bands;
  }

  std::span<const ExpertJob> jobs;
  NinferMatrix NinferExpert::* which;
  Layout layout;
  Kernels kernels;
  int64_t cost = 0;
};

// Each round has a portion for every thread, and takes half of what is left. The last one takes it all.
struct Rounds {
  Rounds(int threads, size_t bands)
      : threads(threads), count(std::clamp<int>(std::bit_width(bands / threads / kLeastBands), 1, kMostRounds)) {}

  int portions() const { return threads * count; }

  int64_t cost_before(int portion, int64_t cost) const {
    const int round = std::min(portion / threads, count - 1);
    const int64_t left = cost >> round, taken = round == count - 1 ? left : left - left / 2;
    return cost - left + taken * (portion - round * threads) / threads;
  }

  int threads, count;
};

// The bands of a stage that begin within one part of its cost.
class Portion {
 public:
  Portion(const Stage& stage, int index, Rounds rounds)
      : stage_(stage), from_(rounds.cost_before(index, stage.cost)), to_(rounds.cost_before(index + 1, stage.cost)) {
    list_slices();
  }

  // Starts on the weights while `waiting` holds.
  void fetch_while(auto waiting) const {
    Prefetcher ahead(stage_.layout, {slices_, count_});
    for (int bytes = 0; bytes < kEarlyBytes && !ahead.done() && waiting(); bytes += stage_.layout.tile_bytes) {
      ahead.fetch_tile(stage_.layout.tile_bytes);
    }
  }

  // `input(pair, hidden row)` is a row of x. Calls finish(pair, hidden row, band, its 16 results in order).
  void multiply(auto input, auto finish) {
    for (; count_ > 0; list_slices()) {
      Prefetcher ahead(stage_.layout, {slices_, count_}), idle(stage_.layout, {});
      for (int bytes = 0; bytes < Prefetcher::kLeadBytes; bytes += stage_.layout.tile_bytes) {
        ahead.fetch_tile(stage_.layout.tile_bytes);
      }
      for (size_t i = 0; i < count_; i++) {
        const auto [pairs, first_row] = users_[i];
        // Later passes over a slice find it in the cache.
        for (size_t done = 0; done < pairs.size(); done += kMostRows) {
          const size_t rows = std::min<size_t>(kMostRows, pairs.size() - done);
          multiply_rows(slices_[i], {pairs.subspan(done, rows), int(first_row + done)}, done ? idle : ahead, input,
                        finish);
        }
      }
    }
  }

 private:
  struct Users {
    std::span<const int32_t> pairs;
    int first_row;  // of the hidden values
  };

  // The next few.
  void list_slices() {
    count_ = 0;
    while (count_ < kSlicesAtOnce && job_ < stage_.jobs.size() && to_ > 0) {
      const ExpertJob& job = stage_.jobs[job_];
      const int64_t cost = band_cost(job), bands = stage_.layout.bands;
      const int64_t first = ceil_div(std::max<int64_t>(from_, 0), cost), end = std::min(ceil_div(to_, cost), bands);
      if (first < end) {
        const int64_t last = std::min(end, round_up(first + 1, kPanelBands));
        slices_[count_] = {static_cast<const uint8_t*>((job.expert.*stage_.which).data), int(first), int(last - first)};
        users_[count_++] = {job.pairs, first_row_};
        from_ = last * cost;
      } else {
        from_ -= bands * cost, to_ -= bands * cost;
        first_row_ += job.pairs.size(), job_++;
      }
    }
  }

  void multiply_rows(const Slice& slice, Users users, Prefetcher& ahead, auto input, auto finish) const {
    const size_t rows = users.pairs.size();
    const NinferBf16* x[kMostRows];
    for (size_t r = 0; r < rows; r++) x[r] = input(users.pairs[r], users.first_row + r);
    alignas(kLineBytes) BandSums sums[kPanelBands];
    multiply_slice(stage_.layout, stage_.kernels, slice, {x, rows}, sums, ahead);

    const auto* scales = reinterpret_cast<const float*>(slice.matrix + stage_.layout.row_scales_offset(slice.first));
    for (size_t r = 0; r < rows; r++) {
      for (int band = 0; band < slice.count; band++) {
        float y[kBandRows];
#pragma GCC unroll 16
        for (int i = 0; i < kBandRows; i++) {
          y[i] = sums[band][r][i % 8 * 2 + i / 8] * (scales[band * kBandRows + i] * stage_.kernels.factor);
        }
        finish(users.pairs[r], users.first_row + r, slice.first + band, y);
      }
    }
  }

  const Stage& stage_;
  size_t job_ = 0;
  int first_row_ = 0;
  int64_t from_, to_;  // what is not listed yet, counted from the start of that job
  size_t count_ = 0;
  Slice slices_[kSlicesAtOnce];
  Users users_[kSlicesAtOnce];
};

// A band of gate_up is eight gate rows and then their up rows.
void store_swiglu(const float (&y)[kBandRows], float factor, NinferBf16* hidden) {
  static_assert(kBandRows == 2 * NINFER_INTERLEAVE_ROWS);
  float gates[kBandRows];
  for (int i = 0; i < NINFER_INTERLEAVE_ROWS; i += kLanes) store(gates + i, silu(load(y + i) * factor));
  for (int i = 0; i < NINFER_INTERLEAVE_ROWS; i++)
    hidden[i] = to_bf16(gates[i] * (y[NINFER_INTERLEAVE_ROWS + i] * factor));
}

// Whoever is being waited for may need this core.
void spin_while(auto waiting) {
  for (int spins = 0; waiting(); spins++) spins < 2000 ? relax() : std::this_thread::yield();
}

void compute(std::span<const ExpertJob> jobs, const NinferMailbox& mailbox, int row_pairs, ThreadPool& pool,
             void* scratch) {
  const Stage up(jobs, &NinferExpert::gate_up), down(jobs, &NinferExpert::down);
  const int64_t width = up.layout.columns, hidden_width = down.layout.columns;
  const Rounds rounds(pool.threads(), jobs.size() * up.layout.bands);
  const int portions = rounds.portions();
  NinferBf16* hidden = static_cast<NinferBf16*>(scratch);
  struct alignas(kLineBytes) {
    std::atomic<int> portions;
  } begun{0}, unfinished{portions};  // of gate_up

  const auto go_up = [&](int index) {
    Portion(up, index, rounds)
        .multiply([&](int pair, int) { return mailbox.x + pair / row_pairs * width; },
                  [&](int pair, int row, int band, const auto& y) {
                    store_swiglu(y, mailbox.factors[pair / row_pairs],
                                 hidden + row * hidden_width + band * kBandRows / 2);
                  });
    unfinished.portions.fetch_sub(1, std::memory_order_release);
  };
  const auto waiting = [&] { return unfinished.portions.load(std::memory_order_acquire) > 0; };

  pool.for_each(portions, [&](int index) {
    while (waiting()) {
      const int next = begun.portions.fetch_add(1, std::memory_order_relaxed);
      if (next >= portions) break;
      go_up(next);
    }
    Portion portion(down, index, rounds);
    portion.fetch_while(waiting);
    spin_while(waiting);
    portion.multiply([&](int, int row) { return hidden + row * hidden_width; },
                     [&](int pair, int, int band, const auto& y) {
                       convert(y, kBandRows, mailbox.results + pair * width + band * kBandRows);
                     });
  });
}

}  // namespace
}  // namespace tiled

int64_t tiled_scratch_bytes(const NinferExpert& like, int pairs, int) {
  return int64_t(pairs) * like.down.inputs * sizeof(NinferBf16);
}

void compute_tiled_jobs(std::span<const ExpertJob> jobs, const NinferMailbox& mailbox, int row_pairs, ThreadPool& pool,
                        void* scratch) {
  if (!jobs.empty()) tiled::compute(jobs, mailbox, row_pairs, pool, scratch);
}

}  // namespace ninfer::cpu::NINFER_ISA
