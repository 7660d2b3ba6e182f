// y = epilogue(x * W^T) for any number of rows.
//
// Bound:    memory for a few rows, where each weight byte is read once and decoded in registers. Arithmetic for more,
//           where a stretch of a panel is decoded once into the L1 cache and every tile of rows passes over it.
// Mapping:  a thread takes one panel and one band of rows. Lanes are outputs, and x is broadcast.
// Layout:   W as in layout.h. x is first widened to FP32 in scratch, as [stretch, row, column].
// Promise:  each sum runs over the columns in order, so a row's result depends neither on the other rows, nor on
//           their number, nor on the threads.
#include <algorithm>

#include "formats.h"
#include "kernels.h"
#include "residual.h"

namespace ninfer::cpu::NINFER_ISA {
namespace {

constexpr int kStretchColumns = kLongestRun;
constexpr int kFewRows = 4;
constexpr int kTileRows = kRegisters * 3 / 8;  // with two vectors of sums each, they fill 3/4 of the registers
constexpr int kBandRows = 192;

using Inputs = float[kStretchColumns];
using Sums = float[kPanelRows];

// The format of weights that are already decoded.
struct FloatBlock {
  alignas(Floats) float values[kBlockColumns][kPanelRows];
};

Floats decode(const FloatBlock& block, int row, int column) { return load(&block.values[column][row]); }

// Keeps the memory bus busy while the core is decoding and multiplying.
void prefetch_after(const void* start, int bytes) {
  constexpr int kDistanceBytes = 4096, kLineBytes = 64;
  for (int i = 0; i < bytes; i += kLineBytes) __builtin_prefetch(advance_bytes(start, kDistanceBytes + i));
}

// The main loop: adds the products of a run with kRows rows of x, from `first_column` on, to their sums.
template <int kRows, class Block>
[[gnu::flatten]] void multiply_tile(const Run<Block>& run, const Inputs* x, int first_column, Sums* sums) {
  // Few rows need more vectors each to hide the latency of the additions.
  constexpr int kVectors = std::min(kRows <= 2 ? 4 : 2, kPanelRows / kLanes);
#pragma GCC unroll 1
  for (int first = 0; first < kPanelRows; first += kVectors * kLanes) {
    Decoder<Block> decoders[kVectors];
    for (int v = 0; v < kVectors; v++) decoders[v] = {run, first + v * kLanes};
    Floats tile[kRows][kVectors];
    for (int r = 0; r < kRows; r++) {
      for (int v = 0; v < kVectors; v++) tile[r][v] = load(&sums[r][first + v * kLanes]);
    }
#pragma GCC unroll 1
    for (int index = 0; index < run.count; index++) {
      const Block& block = run.blocks[index];
      if constexpr (!std::is_same_v<Block, FloatBlock>) prefetch_after(&block, sizeof block);
#pragma GCC unroll 16
      for (int column = 0; column < kBlockColumns; column++) {
        for (int v = 0; v < kVectors; v++) {
          const Floats weights = decoders[v](block, first + v * kLanes, column);
          for (int r = 0; r < kRows; r++) tile[r][v] += weights * x[r][first_column + index * kBlockColumns + column];
        }
      }
    }
    for (int r = 0; r < kRows; r++) {
      for (int v = 0; v < kVectors; v++) store(&sums[r][first + v * kLanes], tile[r][v]);
    }
  }
}

// Covers the rows with tiles of kRows, and what is left with a smaller one.
template <int kRows, class Block>
void multiply_rows(const Run<Block>& run, const Inputs* x, int first_column, Sums* sums, int rows) {
  for (; rows >= kRows; rows -= kRows, x += kRows, sums += kRows) multiply_tile<kRows>(run, x, first_column, sums);
  if constexpr (kRows > 1) multiply_rows<kRows - 1>(run, x, first_column, sums, rows);
}

template <class Block>
[[gnu::flatten]] void expand(const Run<Block> run, FloatBlock* __restrict expanded) {
#pragma GCC unroll 1
  for (int row = 0; row < kPanelRows; row += kLanes) {
    const Decoder decoder(run, row);
    for (int index = 0; index < run.count; index++) {
      if (row == 0) prefetch_after(run.blocks + index, sizeof(Block));
#pragma GCC unroll 16
      for (int column = 0; column < kBlockColumns; column++) {
        store(&expanded[index].values[column][row], decoder(run.blocks[index], row, column));
      }
    }
  }
}

// The stretch is the panel's columns from `first` up to `end`.
template <class Block>
void multiply_stretch(Panel<Block>& panel, int first, int end, const Inputs* x, Sums* sums, int rows) {
  FloatBlock expanded[kStretchColumns / kBlockColumns];
  panel.walk_to(end, [&](const Run<Block>& run, int column) {
    if constexpr (Grouped<Block>) prefetch_after(run.scales, 2 * kPanelRows * sizeof(typename Block::Scale));
    if (rows <= kFewRows) return multiply_rows<kFewRows>(run, x, column - first, sums, rows);
    expand(run, expanded + (column - first) / kBlockColumns);
  });
  if (rows > kFewRows) multiply_rows<kTileRows>(Run{expanded, (end - first) / kBlockColumns}, x, 0, sums, rows);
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
  Panel<Block> panel(*item.matrix, item.panel);
  const int inputs = item.matrix->inputs;
  alignas(Floats) Sums sums[kBandRows];
  std::memset(sums, 0, item.rows * sizeof(Sums));
  const Inputs* x = activations.x + item.first_row;
  for (int first = 0; first < inputs; first += kStretchColumns, x += op.rows) {
    multiply_stretch(panel, first, std::min(first + kStretchColumns, inputs), x, sums, item.rows);
  }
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
