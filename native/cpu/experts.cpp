// A mixture of experts. A pair is a row with one of its experts, the shared one included.
//
// Bound:    memory while an expert has a few rows, and then arithmetic; see panel_product.h.
// Mapping:  the pairs are sorted by expert and cut into bundles. A thread takes one panel of one bundle, so a single
//           row gives hundreds of items, and the threads meet only after every gate_up and after every down.
// Layout:   hidden values and results are BF16 in scratch, a row for each pair.
// Promise:  a row adds up its results by rank, so it depends neither on the other rows nor on the threads.
#include <algorithm>
#include <array>
#include <ranges>
#include <utility>

#include "kernels.h"
#include "panel_product.h"
#include "residual.h"

namespace ninfer::cpu::NINFER_ISA {
namespace {

constexpr int kBundlePairs = 4 * kTileRows;  // a stretch of their inputs stays in the L1 cache beside the weights

struct Pair {
  int expert;  // expert_count for the shared one, and -1 in a padding row
  float weight;
  float factor;  // what completes the row's norm
};

struct Bundle {
  int expert;
  int count;
  const int* pairs;
};

// The scratch memory. A row's pairs are adjacent, by rank, with the shared expert last.
struct Mixture {
  Mixture(const NinferExperts& op, void* scratch)
      : width(op.first.down.outputs),
        hidden_width(std::max(op.first.down.inputs, op.shared.down.inputs)),
        row_pairs(op.chosen + 1),
        pair_count(op.batch.row_count * row_pairs) {
    const auto take = [&]<class T>(T*& array, int64_t count) {
      array = advance_bytes(static_cast<T*>(scratch), bytes);
      bytes += round_up(count * sizeof(T), 64);
    };
    take(pairs, pair_count);
    take(sorted, pair_count);
    take(bundles, pair_count / kBundlePairs + op.expert_count + 1);
    take(hidden, pair_count * hidden_width);
    take(results, pair_count * width);
  }

  const int64_t width, hidden_width;
  const int row_pairs, pair_count;
  int64_t bytes = 0;
  Pair* pairs;
  int* sorted;
  Bundle* bundles;
  NinferBf16* hidden;
  NinferBf16* results;
};

void choose_experts(const NinferExperts& op, int64_t row, const Mixture& mixture) {
  Pair* pairs = mixture.pairs + row * mixture.row_pairs;
  if (op.batch.rows[row].slot < 0) {
    std::fill_n(pairs, mixture.row_pairs, Pair{-1, 0, 0});
    return;
  }
  const float* logits = op.logits + row * op.logits_stride;
  float scores[NINFER_MOST_EXPERTS], odds[NINFER_MOST_CHOSEN], total = 0;
  std::transform(logits, logits + op.expert_count, scores, comparable);
  int best[NINFER_MOST_CHOSEN];
  std::ranges::partial_sort_copy(std::views::iota(0, op.expert_count), std::span(best, op.chosen),
                                 [&](int a, int b) { return scores[a] != scores[b] ? scores[a] > scores[b] : a < b; });
  for (int rank = 0; rank < op.chosen; rank++) total += odds[rank] = std::exp(scores[best[rank]] - scores[best[0]]);

  const float factor = norm_factor(op.residual.normed.squares, row, mixture.width, op.eps);
  for (int rank = 0; rank < op.chosen; rank++) pairs[rank] = {best[rank], odds[rank] / total, factor};
  pairs[op.chosen] = {op.expert_count, sigmoid(splat(logits[op.expert_count]))[0], factor};
}

// In the order of the experts, so the shared one's come last.
std::span<const Bundle> bundle_pairs(const NinferExperts& op, const Mixture& mixture) {
  std::array<int, NINFER_MOST_EXPERTS + 1> places{};  // each expert's count, and then where its next pair goes
  for (int pair = 0; pair < mixture.pair_count; pair++) {
    if (const int expert = mixture.pairs[pair].expert; expert >= 0) places[expert]++;
  }
  Bundle* end = mixture.bundles;
  for (int expert = 0, first = 0; expert <= op.expert_count; expert++) {
    const int count = std::exchange(places[expert], first);
    for (int done = 0; done < count; done += kBundlePairs) {
      *end++ = {expert, std::min(kBundlePairs, count - done), mixture.sorted + first + done};
    }
    if (op.uses && expert < op.expert_count) op.uses[expert] += count;
    first += count;
  }
  for (int pair = 0; pair < mixture.pair_count; pair++) {
    if (const int expert = mixture.pairs[pair].expert; expert >= 0) mixture.sorted[places[expert]++] = pair;
  }
  return {mixture.bundles, end};
}

// Calls body(bundle, its expert's matrix, panel) on the pool's threads.
void for_each_panel(const NinferExperts& op, NinferMatrix NinferExpert::* which, std::span<const Bundle> bundles,
                    ThreadPool& pool, auto body) {
  const int routed = std::ranges::lower_bound(bundles, op.expert_count, {}, &Bundle::expert) - bundles.begin();
  const int panels = panel_count(op.first.*which), shared_panels = panel_count(op.shared.*which);
  // The shared expert's bundles are the fullest, so they start first.
  const int shared_items = (bundles.size() - routed) * shared_panels;
  pool.for_each(shared_items + routed * panels, [&](int item) {
    if (item < shared_items)
      return body(bundles[routed + item / shared_panels], op.shared.*which, item % shared_panels);
    const Bundle& bundle = bundles[(item - shared_items) / panels];
    NinferMatrix matrix = op.first.*which;
    matrix.data = advance_bytes(matrix.data, bundle.expert * op.expert_bytes);
    body(bundle, matrix, (item - shared_items) % panels);
  });
}

// Rows that lie anywhere. Widening them anew for each panel costs little, and saves a pass and a copy of each pair.
struct GatheredRows {
  void multiply(const NinferMatrix& matrix, int panel, int count) {
    alignas(Floats) Inputs stretch[kBundlePairs];
    const auto stretch_at = [&](int column) {
      const int columns = std::min(kStretchColumns, matrix.inputs - column);
      for (int r = 0; r < count; r++) convert(x[r] + column, columns, stretch[r]);
      return &stretch[0];
    };
    multiply_panel(matrix, panel, count, stretch_at, factors, sums);
  }

  const NinferBf16* x[kBundlePairs];
  float factors[kBundlePairs];
  alignas(Floats) Sums sums[kBundlePairs];
};

void add_results(const NinferExperts& op, int64_t row, const Mixture& mixture) {
  if (op.batch.rows[row].slot < 0) return;
  const Pair* pairs = mixture.pairs + row * mixture.row_pairs;
  const NinferBf16* results = mixture.results + row * mixture.row_pairs * mixture.width;
  float* residual = op.residual.values + row * mixture.width;
  for (int i = 0; i < mixture.width; i += kLanes) {
    Floats sum{};
    for (int rank = 0; rank <= op.chosen; rank++) sum += load(results + rank * mixture.width + i) * pairs[rank].weight;
    store(residual + i, load(residual + i) + sum);
  }
  write_normed(op.residual, row, mixture.width);
}

}  // namespace

int64_t scratch_bytes(const NinferExperts& op, int) { return Mixture(op, nullptr).bytes; }

void run(const NinferExperts& op, Context context) {
  const Mixture mixture(op, context.scratch);
  context.pool.for_each(op.batch.row_count, [&](int row) { choose_experts(op, row, mixture); });
  const std::span<const Bundle> bundles = bundle_pairs(op, mixture);

  const auto go_up = [&](const Bundle& bundle, const NinferMatrix& gate_up, int panel) {
    GatheredRows rows;
    for (int r = 0; r < bundle.count; r++) {
      rows.x[r] = op.residual.normed.values + bundle.pairs[r] / mixture.row_pairs * mixture.width;
      rows.factors[r] = mixture.pairs[bundle.pairs[r]].factor;
    }
    rows.multiply(gate_up, panel, bundle.count);
    NinferBf16* hidden = mixture.hidden + panel * kPanelRows / 2;
    for (int r = 0; r < bundle.count; r++) {
      store_swiglu(rows.sums[r], panel_outputs(gate_up, panel), hidden + bundle.pairs[r] * mixture.hidden_width);
    }
  };
  for_each_panel(op, &NinferExpert::gate_up, bundles, context.pool, go_up);

  const auto go_down = [&](const Bundle& bundle, const NinferMatrix& down, int panel) {
    GatheredRows rows;
    for (int r = 0; r < bundle.count; r++) {
      rows.x[r] = mixture.hidden + bundle.pairs[r] * mixture.hidden_width;
      rows.factors[r] = 1;
    }
    rows.multiply(down, panel, bundle.count);
    NinferBf16* results = mixture.results + panel * kPanelRows;
    for (int r = 0; r < bundle.count; r++) {
      convert(rows.sums[r], panel_outputs(down, panel), results + bundle.pairs[r] * mixture.width);
    }
  };
  for_each_panel(op, &NinferExpert::down, bundles, context.pool, go_down);

  context.pool.for_each(op.batch.row_count, [&](int row) { add_results(op, row, mixture); });
}

}  // namespace ninfer::cpu::NINFER_ISA
