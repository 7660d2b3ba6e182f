// y = epilogue(x * W^T) for any number of rows.
//
// Bound:    memory for a few rows, where each weight byte is read once and decoded in registers. Arithmetic for more,
//           where a run of a panel is decoded once into the L1 cache and every tile of rows passes over it.
// Mapping:  a thread takes one panel and one band of rows. Lanes are outputs, and x is broadcast.
// Layout:   W as in layout.h. x is first widened to FP32 in scratch, as [stretch, row, column].
// Promise:  each run is summed over its columns in order, then scaled and added to the runs before it, so a row's
//           result depends neither on the other rows, nor on their number, nor on the threads.
#include <algorithm>

#include "formats.h"
#include "kernels.h"
#include "residual.h"

namespace ninfer::cpu::NINFER_ISA {
namespace {

constexpr int kStretchColumns = kLongestRun;
constexpr int kTileRows = kRegisters * 3 / 8;  // with two vectors of sums each, they fill 3/4 of the registers
constexpr int kBandRows = 192;

using Inputs = float[kStretchColumns];
using Sums = float[kPanelRows];

// The format of weights that are already decoded.
struct FloatBlock {
  alignas(Floats) float values[kBlockColumns][kPanelRows];
};

Floats decode(const FloatBlock& block, int row, int column) { return load(&block.values[column][row]); }

using NINFER_ISA::decode;

// Keeps the memory bus busy while the core is decoding and multiplying.
void prefetch_after(const void* start, int bytes) {
  constexpr int kDistanceBytes = 4096, kLineBytes = 64;
  for (int i = 0; i < bytes; i += kLineBytes) __builtin_prefetch(advance_bytes(start, kDistanceBytes + i));
}

// The main loop: adds the products of `count` blocks with kRows rows of x to their sums.
template <int kRows, class Block>
[[gnu::flatten, gnu::noinline]] void multiply_tile(const Block* blocks, int count, const float* scales, const float* x,
                                                   Sums* sums) {
  // Few rows need more vectors each to hide the latency of the additions.
  constexpr int kVectors = std::min(kRows <= 2 ? 4 : 2, kPanelRows / kLanes);
#pragma GCC unroll 1
  for (int first = 0; first < kPanelRows; first += kVectors * kLanes) {
    Floats tile[kRows][kVectors] = {};
#pragma GCC unroll 1
    for (int index = 0; index < count; index++) {
      if constexpr (!std::is_same_v<Block, FloatBlock>) prefetch_after(blocks + index, sizeof(Block));
#pragma GCC unroll 16
      for (int column = 0; column < kBlockColumns; column++) {
        Floats weights[kVectors];
        for (int v = 0; v < kVectors; v++) weights[v] = decode(blocks[index], first + v * kLanes, column);
        for (int r = 0; r < kRows; r++) {
          const float input = x[r * kStretchColumns + index * kBlockColumns + column];
          for (int v = 0; v < kVectors; v++) tile[r][v] += weights[v] * input;
        }
      }
    }
    for (int r = 0; r < kRows; r++) {
      for (int v = 0, at = first; v < kVectors; v++, at += kLanes) {
        store(sums[r] + at, load(sums[r] + at) + tile[r][v] * load(scales + at));
      }
    }
  }
}

// Covers the rows with tiles of kRows, and what is left with a smaller one.
template <int kRows, class Block>
void multiply_rows(const Block* blocks, int count, const float* scales, const float* x, Sums* sums, int rows) {
  for (; rows >= kRows; rows -= kRows, x += kRows * kStretchColumns, sums += kRows) {
    multiply_tile<kRows>(blocks, count, scales, x, sums);
  }
  if constexpr (kRows > 1) multiply_rows<kRows - 1>(blocks, count, scales, x, sums, rows);
}

template <class Block>
[[gnu::flatten]] void expand(const Block* __restrict blocks, int count, FloatBlock* __restrict expanded) {
  for (int index = 0; index < count; index++) {
    prefetch_after(blocks + index, sizeof(Block));
#pragma GCC unroll 1
    for (int row = 0; row < kPanelRows; row += kLanes) {
#pragma GCC unroll 16
      for (int column = 0; column < kBlockColumns; column++) {
        store(&expanded[index].values[column][row], decode(blocks[index], row, column));
      }
    }
  }
}

// An offset is the same in every column, so it meets the sum of x.
void add_offsets(const float* offsets, int columns, const float* x, Sums* sums, int rows) {
  for (int r = 0; r < rows; r++, x += kStretchColumns) {
    Floats parts{};
    for (int i = 0; i < columns; i += kLanes) parts += load(x + i);
    const float total = sum_lanes(parts);
    for (int i = 0; i < kPanelRows; i += kLanes) store(sums[r] + i, load(sums[r] + i) + load(offsets + i) * total);
  }
}

// `x` is at the run's first column. Its rows are kStretchColumns apart.
template <class Block>
void multiply_run(const Run<Block>& run, const float* x, Sums* sums, int rows) {
  // Each count of rows is a copy of the unrolled decoder, and those that take longest to compile gain the least.
  constexpr int kFewRows = kLanes < 8 || requires { run.blocks->last_bits; } ? 1 : 4;
  if constexpr (Grouped<Block>) prefetch_after(run.scales, 2 * kPanelRows * sizeof(typename Block::Scale));
  const Scaling scaling(run);
  if (rows <= kFewRows) {
    multiply_rows<kFewRows>(run.blocks, run.count, scaling.scales, x, sums, rows);
  } else {
    FloatBlock expanded[kLongestRun / kBlockColumns];
    expand(run.blocks, run.count, expanded);
    multiply_rows<kTileRows>(expanded, run.count, scaling.scales, x, sums, rows);
  }
  if (run.zeros) add_offsets(scaling.offsets, run.count * kBlockColumns, x, sums, rows);
}

int stretch_count(const NinferMatmul& op) { return ceil_div(op.weights[0].inputs, kStretchColumns); }

// The scratch memory.
struct Activations {
  Activations(const NinferMatmul& op, void* scratch)
      : x(static_cast<Inputs*>(scratch)), factors(x[int64_t(stretch_count(op)) * op.rows]) {}

  Inputs* x;
  float* factors;  // [rows]: what completes the norm
};

void widen_row(const NinferMatmul& op, int64_t row, const Activations& activations) {
  const int inputs = op.weights[0].inputs;
  for (int64_t stretch = 0; stretch < stretch_count(op); stretch++) {
    const int first = stretch * kStretchColumns;
    convert(op.x + row * inputs + first, std::min(kStretchColumns, inputs - first),
            activations.x[stretch * op.rows + row]);
  }
  activations.factors[row] = norm_factor(op.squares, row, inputs, op.eps);
}

// Writes `count` results of one row, the first of which is y[row, column].
void finish(const NinferMatmul& op, int64_t row, int column, const Sums& y, int count) {
  switch (op.epilogue) {
    case NINFER_STORE_BF16:
      std::transform(y, y + count, static_cast<NinferBf16*>(op.out) + row * op.out_stride + column, to_bf16);
      break;
    case NINFER_STORE_FP32:
      std::copy_n(y, count, static_cast<float*>(op.out) + row * op.out_stride + column);
      break;
    case NINFER_SWIGLU: {
      Sums gates;
      for (int i = 0; i < kPanelRows; i += kLanes) store(gates + i, silu(load(y + i)));
      NinferBf16* out = static_cast<NinferBf16*>(op.out) + row * op.out_stride + column / 2;
      for (int first = 0; first < count; first += 2 * NINFER_INTERLEAVE_ROWS) {
        const float* ups = y + first + NINFER_INTERLEAVE_ROWS;
        for (int i = 0; i < NINFER_INTERLEAVE_ROWS; i++) *out++ = to_bf16(gates[first + i] * ups[i]);
      }
      break;
    }
    case NINFER_SET_RESIDUAL:
      std::copy_n(y, count, op.residual.values + row * op.weights[0].outputs + column);
      break;
    case NINFER_ADD_RESIDUAL: {
      float* residual = op.residual.values + row * op.weights[0].outputs + column;
      for (int i = 0; i < count; i += kLanes) store(residual + i, load(residual + i) + load(y + i));
      break;
    }
  }
}

// One thread's share.
struct Item {
  const NinferMatrix* matrix;
  int panel;
  int column;  // of y
  int first_row;
  int rows;
};

int panel_count(const NinferMatrix& matrix) { return ceil_div(matrix.outputs, kPanelRows); }

Item find_item(const NinferMatmul& op, int band, int panel) {
  const NinferMatrix* matrix = op.weights;
  int column = 0;
  for (; panel >= panel_count(*matrix); matrix++) {
    panel -= panel_count(*matrix);
    column += matrix->outputs;
  }
  const int first_row = band * kBandRows;
  return {matrix, panel, column + panel * kPanelRows, first_row, std::min(kBandRows, op.rows - first_row)};
}

template <class Block>
void compute(const NinferMatmul& op, const Item& item, const Activations& activations) {
  const Panel<Block> panel(*item.matrix, item.panel);
  alignas(Floats) Sums sums[kBandRows];
  std::memset(sums, 0, item.rows * sizeof(Sums));
  panel.for_each_run([&](const Run<Block>& run, unsigned first) {
    const Inputs& x = activations.x[int64_t(first / kStretchColumns) * op.rows + item.first_row];
    multiply_run(run, x + first % kStretchColumns, sums, item.rows);
  });
  const int columns = std::min(kPanelRows, item.matrix->outputs - item.panel * kPanelRows);
  for (int r = 0; r < item.rows; r++) {
    const float factor = activations.factors[item.first_row + r];
    for (int i = 0; i < kPanelRows; i += kLanes) {
      store(sums[r] + i, load(sums[r] + i) * load(panel.row_scales + i) * factor);
    }
    finish(op, item.first_row + r, item.column, sums[r], columns);
  }
}

}  // namespace

int64_t scratch_bytes(const NinferMatmul& op, int) {
  return op.rows * (stretch_count(op) * sizeof(Inputs) + sizeof(float));
}

void run(const NinferMatmul& op, Context context) {
  const Activations activations(op, context.scratch);
  context.pool.for_each(op.rows, [&](int row) { widen_row(op, row, activations); });

  int panels = 0;
  for (int i = 0; i < op.weight_count; i++) panels += panel_count(op.weights[i]);
  context.pool.for_each(ceil_div(op.rows, kBandRows) * panels, [&](int index) {
    const Item item = find_item(op, index / panels, index % panels);
    with_block_type(item.matrix->format, [&]<class Block>() { compute<Block>(op, item, activations); });
  });

  if (writes_residual(op)) {
    context.pool.for_each(op.rows, [&](int row) { write_normed(op.residual, row, op.weights[0].outputs); });
  }
}

}  // namespace ninfer::cpu::NINFER_ISA
