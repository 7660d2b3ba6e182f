// The products of one panel of a matrix with some rows of x, which the matmul and the experts are made of.
//
// Bound:    memory for a few rows, where each weight byte is read once and decoded in registers. Arithmetic for more,
//           where a run of the panel is decoded once into the L1 cache and every tile of rows passes over it.
// Mapping:  lanes are outputs, and x is broadcast.
// Layout:   W as in layout.h. x is FP32, and comes in stretches of columns.
// Promise:  each run is summed over its columns in order, then scaled and added to the runs before it, so a row's
//           result depends neither on the other rows nor on their number.
#pragma once

#include <algorithm>

#include "formats.h"

namespace ninfer::cpu::NINFER_ISA {
namespace {

constexpr int kStretchColumns = kLongestRun;
constexpr int kTileRows = kRegisters * 3 / 8;  // with two vectors of sums each, they fill 3/4 of the registers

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
  constexpr int kDistanceBytes = 4096;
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

int panel_count(const NinferMatrix& matrix) { return ceil_div(matrix.outputs, kPanelRows); }
int panel_outputs(const NinferMatrix& matrix, int panel) {
  return std::min(kPanelRows, matrix.outputs - panel * kPanelRows);
}

// sums[r] = factors[r] * row r of x * the panel's transpose. `stretch_at(column)` gives the rows' Inputs from that
// column on, and is asked once for each stretch, in order.
void multiply_panel(const NinferMatrix& matrix, int index, int rows, auto stretch_at, const float* factors,
                    Sums* sums) {
  with_block_type(matrix.format, [&]<class Block>() {
    const Panel<Block> panel(matrix, index);
    std::memset(sums, 0, rows * sizeof(Sums));
    const Inputs* x = nullptr;
    panel.for_each_run([&](const Run<Block>& run, unsigned first) {
      if (first % kStretchColumns == 0) x = stretch_at(first);
      multiply_run(run, *x + first % kStretchColumns, sums, rows);
    });
    for (int r = 0; r < rows; r++) {
      for (int i = 0; i < kPanelRows; i += kLanes) {
        store(sums[r] + i, load(sums[r] + i) * load(panel.row_scales + i) * factors[r]);
      }
    }
  });
}

// From `count` results of interleaved gate and up rows, to half as many values.
void store_swiglu(const Sums& y, int count, NinferBf16* out) {
  Sums gates;
  for (int i = 0; i < kPanelRows; i += kLanes) store(gates + i, silu(load(y + i)));
  for (int first = 0; first < count; first += 2 * NINFER_INTERLEAVE_ROWS) {
    const float* ups = y + first + NINFER_INTERLEAVE_ROWS;
    for (int i = 0; i < NINFER_INTERLEAVE_ROWS; i++) *out++ = to_bf16(gates[first + i] * ups[i]);
  }
}

}  // namespace
}  // namespace ninfer::cpu::NINFER_ISA
