// Rounds BF16 weights to a narrower format, at load or for a conversion.
//
// Bound:    arithmetic, above all the divisions, of which a search makes one for each candidate.
// Mapping:  a thread takes a row, one group at a time.
#include <algorithm>
#include <span>

#include "../common/slabs.h"
#include "kernels.h"
#include "layout.h"
#include "minifloats.h"

namespace ninfer::cpu::NINFER_ISA {
namespace {

using Group = std::span<const NinferBf16>;

float extreme_of(Group group) {
  // As signed numbers the positive ones are the highest, and as unsigned numbers the negative ones.
  int16_t positive = 0;
  uint16_t negative = 0x8000;
  for (const NinferBf16 value : group) {
    positive = std::max<int16_t>(positive, value);
    negative = std::max(negative, value);
  }
  return to_float(positive > negative - 0x8000 || negative == 0x8000 ? positive : negative);
}

// Each kind of code names its candidates for a group's scale, of which 0 is the plain one.
struct Fp8Codes {
  using Scale = float;
  static constexpr int kBits = 8, kLastCandidate = 0;

  static Scale candidate(float extreme, float row_scale, int) {
    return std::abs(extreme) / (E4m3::kLargest * row_scale);
  }
  static float scale_value(Scale scale) { return scale; }
  static Words encode(Floats values) { return E4m3::encode(values); }
};

struct Fp4Codes {
  using Scale = uint8_t;
  static constexpr int kBits = 4, kFirstCandidate = -2, kLastCandidate = 6;

  static Scale candidate(float extreme, float row_scale, int index) {
    const int plain = E4m3::encode(splat(std::abs(extreme) / (E2m1::kLargest * row_scale)))[0];
    return std::clamp(plain + index, 0, 0x7E);
  }
  static float scale_value(Scale scale) { return decode_e4m3((Words{} + scale) << 24)[0]; }
  static Words encode(Floats values) { return E2m1::encode(values); }
  static Floats decode(Words codes) { return decode_e2m1(codes); }
};

template <int kCodeBits>
struct IntegerCodes {
  using Scale = uint16_t;
  static constexpr int kBits = kCodeBits, kFirstCandidate = -4, kLastCandidate = 8, kZero = 1 << (kBits - 1);

  static Scale candidate(float extreme, float row_scale, int index) {
    return Fp16::encode(splat(to_float(to_bf16(extreme / (-(kZero + index / 4.f) * row_scale)))))[0];
  }
  static float scale_value(Scale scale) { return decode_fp16(Words{} + scale)[0]; }
  static Words encode(Floats values) {
    constexpr float kRounder = 0x1.8p23f + kZero;  // adding it leaves the code in the low bits
    return Words(kRounder - max(-max(values, splat(-kZero)), splat(1 - kZero))) & 0xFF;
  }
  static Floats decode(Words codes) { return to_floats(codes - kZero); }
};

template <class Codes>
Words codes_for(Floats values, float step) {
  return Codes::encode(step != 0 ? values / step : Floats{});
}

template <class Codes>
typename Codes::Scale choose_scale(Group group, float row_scale, bool search) {
  const float extreme = extreme_of(group);
  auto best = Codes::candidate(extreme, row_scale, 0);
  if constexpr (Codes::kLastCandidate > 0) {
    float least_error = INFINITY;
#pragma GCC unroll 1
    for (int index = Codes::kFirstCandidate; search && index <= Codes::kLastCandidate; index++) {
      const auto scale = Codes::candidate(extreme, row_scale, index);
      const float step = Codes::scale_value(scale) * row_scale;
      Floats errors{};
      for (size_t i = 0; i < group.size(); i += kLanes) {
        const Floats values = load(&group[i]), missed = Codes::decode(codes_for<Codes>(values, step)) * step - values;
        errors += missed * missed;
      }
      if (const float error = sum_lanes(errors); error < least_error) least_error = error, best = scale;
    }
  }
  return best;
}

// `first` is the group's place among the slab's elements.
template <class Codes>
void write_codes(const NinferSlab& slab, int64_t first, Group group, float step) {
  for (size_t at = 0; at < group.size(); at += kBlockColumns) {
    uint32_t codes[kBlockColumns];
    for (int i = 0; i < kBlockColumns; i += kLanes) {
      const Words encoded = codes_for<Codes>(load(&group[at + i]), step);
      std::memcpy(codes + i, &encoded, sizeof encoded);
    }
    const JoinedCodes<Codes::kBits> joined(codes);
    const int64_t index = (first + at) / kBlockColumns;
    std::memcpy(advance_bytes(slab.codes, index * sizeof joined.words), joined.words, sizeof joined.words);
    if constexpr (constexpr int kBytes = joined.kHighBits * kBlockColumns / 8; kBytes > 0) {
      std::memcpy(slab.high_bits + index * kBytes, &joined.high_bits, kBytes);
    }
  }
}

float find_row_scale(int format, Group row) {
  const float largest = std::abs(extreme_of(row));
  if (largest == 0 || format == NINFER_FP8_GROUPS) return 1;
  if (is_integer(format)) return std::ldexp(1.f / 256, std::ilogb(largest));
  return largest / (format == NINFER_FP8 ? E4m3::kLargest : E4m3::kLargest * E2m1::kLargest);
}

template <class Codes>
void quantize_row(const NinferQuantize& op, int64_t row) {
  const NinferSlab slab = op.target;
  const Group values(op.source + row * slab.inputs, slab.inputs);
  if (!op.row_scales_given) slab.row_scales[row] = find_row_scale(slab.format, values);
  const float row_scale = slab.row_scales[row];
  const int columns = slab.format == NINFER_FP8 ? slab.inputs : std::max(slab.group, kBlockColumns);
  const int groups = ceil_div(slab.inputs, columns);
  for (int index = 0; index < groups; index++) {
    const Group group = values.subspan(index * columns, std::min(columns, slab.inputs - index * columns));
    float step = row_scale;
    if (slab.format != NINFER_FP8) {
      const auto scale = choose_scale<Codes>(group, row_scale, op.search);
      static_cast<typename Codes::Scale*>(slab.group_scales)[row * groups + index] = scale;
      step *= Codes::scale_value(scale);
    }
    write_codes<Codes>(slab, group.data() - op.source, group, step);
  }
}

}  // namespace

void run(const NinferQuantize& op, Context context) {
  context.pool.for_each(op.target.rows, [&](int row) {
    with_block_type(op.target.format, [&]<class Block>() {
      if constexpr (Integer<Block>) {
        quantize_row<IntegerCodes<Block::kBits>>(op, row);
      } else {
        quantize_row<std::conditional_t<std::is_same_v<Block, Nvfp4Block>, Fp4Codes, Fp8Codes>>(op, row);
      }
    });
  });
}

}  // namespace ninfer::cpu::NINFER_ISA
