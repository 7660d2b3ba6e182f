// The products of some bands of one panel, in the GPU's layout, with a few rows of x.
//
// Bound:    about equally by decoding and by what one core can draw from memory, so the two must overlap.
// Mapping:  a tile is transposed in registers, at three shuffles for 128 codes. Then lanes are outputs and x is
//           broadcast, so x keeps its order, a vector of scales serves 16 columns, and no lanes are ever summed.
// Layout:   W as in tiled_layout.h. x is BF16, and is prepared a step at a time.
// Promise:  each quarter of a tile is summed in one order, then scaled and added to the quarters before it, so a row's
//           result depends neither on the other rows nor on their number.
#pragma once

#include <algorithm>
#include <array>
#include <span>
#include <utility>

#include "tiled_formats.h"

namespace ninfer::cpu::NINFER_ISA::tiled {

constexpr int kMostRows = kLanes < 8 ? 4 : 8;  // for which a weight is decoded once

// Some adjacent bands of one panel.
struct Slice {
  const uint8_t* matrix;
  int first, count;
};

// Goes through the tiles of some slices in the order of multiply_slice, asking for each to be brought into the cache.
// A slice of a panel is many short runs of bytes, which the hardware does not foresee.
class Prefetcher {
 public:
  static constexpr int kLeadBytes = 4096;

  Prefetcher(const Layout& layout, std::span<const Slice> slices) : layout_(layout), slices_(slices) { begin_step(); }

  bool done() const { return slices_.empty(); }

  // The main loop knows the size as a constant.
  void fetch_tile(int bytes) {
    if (done()) return;
    fetch(tile_, bytes);
    tile_ += bytes;
    if (--left_ == 0) next_run();
  }

 private:
  static void fetch(const uint8_t* start, int bytes) {
    for (int i = 0; i < bytes; i += kLineBytes) __builtin_prefetch(start + i);
  }

  // For what may begin in the middle of a line.
  static void fetch_lines_of(const uint8_t* start, int bytes) {
    const int before = uintptr_t(start) % kLineBytes;
    fetch(start - before, before + bytes);
  }

  [[gnu::noinline]] void next_run() {
    if (++across_ < kStepTiles) {
      left_ = slices_[0].count;
      tile_ += (kPanelBands - left_) * layout_.tile_bytes;
      return;
    }
    if (++step_ == layout_.steps) step_ = 0, slices_ = slices_.subspan(1);
    begin_step();
  }

  void begin_step() {
    if (done()) return;
    const Slice& slice = slices_[0];
    const uint8_t* step = slice.matrix + layout_.step_offset(slice.first, step_);
    const int down = slice.first % kPanelBands, rows = slice.count * kBandRows;
    tile_ = step + layout_.tile_offset(0, down);
    across_ = 0;
    left_ = slice.count;
    if (step_ == 0) fetch(slice.matrix + layout_.row_scales_offset(slice.first), rows * sizeof(float));
    for (int group = 0, place = down * kBandRows; group < layout_.groups; group++, place += kPanelRows) {
      fetch_lines_of(step + layout_.scales_offset + place * layout_.scale_bytes, rows * layout_.scale_bytes);
      if (layout_.has_zeros) fetch_lines_of(step + layout_.zeros_offset + place, rows);
    }
  }

  const Layout& layout_;
  std::span<const Slice> slices_;  // from the present one on
  int step_ = 0, across_ = 0;
  int left_ = 0;  // of the tiles down
  const uint8_t* tile_ = nullptr;
};

using Inputs = float[kStepColumns];
using BandSums = float[kMostRows][kBandRows];  // in the order that the band's rows are stored in

// The main loop: adds the products of a strip with kRows rows of x, which start at its first column, to their sums.
template <class Format, class Arithmetic, int kRows>
void multiply_strip(const Strip& strip, const float* x, BandSums& sums) {
  // Few rows need several quarters at once to hide the latency of the additions.
  constexpr int kTogether = std::min<int>(4, std::bit_floor(unsigned(kRegisters / 2 / kRows)));
  constexpr int kUnrolledShares = kRows == 1 && kLanes > 8 ? kShares : 1;
  const Format decoder(strip);
#pragma GCC unroll 4
  for (int first = 0; first < 4; first += kTogether) {
    typename Arithmetic::Sum quarters[kTogether][kRows] = {};
    const auto add_share = [&](int t) {
#pragma GCC unroll 8
      for (int i = 0; i < 2 * kTogether; i++) {
        const int p = 2 * first + i;
        const auto weights = decoder.pair(t, p);
#pragma GCC unroll 8
        for (int r = 0; r < kRows; r++) {
          quarters[i / 2][r] = Arithmetic::add(quarters[i / 2][r], weights, x + r * kStepColumns, kShares * p + t);
        }
      }
    };
#pragma GCC unroll 1
    for (int t = 0; t < kShares; t += kUnrolledShares) {
#pragma GCC unroll 4
      for (int i = 0; i < kUnrolledShares; i++) add_share(t + i);
    }
#pragma GCC unroll 8
    for (int r = 0; r < kRows; r++) {
      Floats total = load(sums[r] + strip.place);
#pragma GCC unroll 4
      for (int i = 0; i < kTogether; i++) {
        total =
            Arithmetic::add_scaled(total, quarters[i][r], decoder.scale(first + i), x + r * kStepColumns, first + i);
      }
      store(sums[r] + strip.place, total);
    }
  }
}

// One tile of each of a slice's bands.
template <class Format, class Arithmetic, int kRows>
[[gnu::flatten, gnu::noinline]] void multiply_tiles(Strip strip, int bands, const float* x, BandSums* sums,
                                                    Prefetcher& ahead) {
  for (const BandSums* end = sums + bands; sums < end; sums++, strip.down++) {
    ahead.fetch_tile(Format::kTileBytes);
#pragma GCC unroll 1
    for (int place = 0; place < kBandRows; place += kLanes) {
      // Or else the compiler unrolls this loop after all, and broadcasts all of x onto the stack before it.
      if constexpr (kLanes < kBandRows) asm("" : "+r"(place));
      asm("" : "+r"(x));
      strip.place = place;
      multiply_strip<Format, Arithmetic, kRows>(strip, x, *sums);
    }
  }
}

struct Kernels {
  float factor;
  decltype(&FloatingPoint::prepare) prepare;
  std::array<decltype(&multiply_tiles<Bf16, FloatingPoint, 1>), kMostRows> by_rows;  // from one row on
};

inline Kernels kernels_for(int format) {
  return with_decoder(format, []<class Format, class Arithmetic>() {
    return []<int... kIndex>(std::integer_sequence<int, kIndex...>) {
      return Kernels{Format::kFactor, Arithmetic::prepare, {multiply_tiles<Format, Arithmetic, kIndex + 1>...}};
    }(std::make_integer_sequence<int, kMostRows>());
  });
}

// sums[band][r] = x[r] * that band's transpose, without the row scales and the kernels' factor.
inline void multiply_slice(const Layout& layout, const Kernels& kernels, const Slice& slice,
                           std::span<const NinferBf16* const> x, BandSums* sums, Prefetcher& ahead) {
  for (int band = 0; band < slice.count; band++) std::memset(sums[band], 0, x.size() * sizeof sums[band][0]);
  for (int step = 0; step < layout.steps; step++) {
    const int first = step * kStepColumns, columns = std::min(kStepColumns, layout.columns - first);
    alignas(kLineBytes) Inputs inputs[kMostRows];
    for (size_t r = 0; r < x.size(); r++) {
      if (columns == kStepColumns) {
        kernels.prepare(x[r] + first, inputs[r]);
      } else {
        NinferBf16 padded[kStepColumns] = {};
        std::copy_n(x[r] + first, columns, padded);
        kernels.prepare(padded, inputs[r]);
      }
      // Another core wrote them, or the GPU.
      for (int i = 0; i < kStepColumns; i += kLineBytes / 2) __builtin_prefetch(x[r] + first + 2 * kStepColumns + i);
    }
    const uint8_t* bytes = slice.matrix + layout.step_offset(slice.first, step);
    for (int across = 0; across < kStepTiles; across++) {
      kernels.by_rows[x.size() - 1]({layout, bytes, across, slice.first % kPanelBands, 0}, slice.count,
                                    inputs[0] + across * kTileColumns, sums, ahead);
    }
  }
}

}  // namespace ninfer::cpu::NINFER_ISA::tiled
