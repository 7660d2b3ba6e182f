// One decoder for each weight format in the GPU's layout. cuda/formats.cuh says where the bits are.
//
// A decoder is made for kLanes rows of one tile. A *quarter* is 16 of its columns, and so two pairs of each share.
// pair(t, p) gives two columns, exactly, as floats or as the halves of each lane; their weights are that * scale(p / 2)
// * kFactor * the row's scale. `p` is a constant once the caller's loops are unrolled, and the compiler shares what two
// pairs have in common.
//
// The GPU decodes by way of subnormal numbers, which cost some CPUs a hundred cycles each. None is made here.
#pragma once

#include "minifloats.h"
#include "tiled_arithmetic.h"

namespace ninfer::cpu::NINFER_ISA::tiled {

// kLanes rows of a tile.
struct Strip {
  const uint8_t* tile() const { return step + layout.tile_offset(across, down); }
  int group_place(int quarter) const { return layout.group_place(across * kTileColumns + 16 * quarter, down) + place; }

  template <class Scale>
  const Scale* scales(int quarter) const {
    return reinterpret_cast<const Scale*>(step + layout.scales_offset) + group_place(quarter);
  }

  const Layout& layout;
  const uint8_t* step;
  int across, down;
  int place;  // of the first row, in the order that they are stored in
};

inline Words rotate_right(Words words, int count) { return words >> count | words << (32 - count) % 32; }

// The low halves of all the lanes, and then the high ones.
inline Words sort_halves(Words words) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  constexpr Bytes kOrder = tabulate<Bytes>([](int i) { return i % 8 / 2 * 4 + i % 16 / 8 * 2 + i % 2; });
  return Words(_mm256_permute4x64_epi64(_mm256_shuffle_epi8(__m256i(words), __m256i(kOrder)), 0xD8));
#else
  constexpr Shorts kOrder = tabulate<Shorts>([](int i) { return i % kLanes * 2 + i / kLanes; });
  return Words(__builtin_shuffle(Shorts(words), kOrder));
#endif
}

// What a decoder has unless it says otherwise.
template <int kFormat>
struct Decoder : Shares<code_bits(kFormat)> {
  static constexpr int kTileBytes = bytes_of_tile(kFormat);
  static constexpr float kFactor = 1;

  explicit Decoder(const Strip& strip) : Shares<code_bits(kFormat)>(strip.tile(), strip.place) {}
  Floats scale(int) const { return splat(1); }
};

struct Bf16 : Decoder<NINFER_BF16> {
  using Decoder::Decoder;
  Columns pair(int t, int p) const { return split_bf16(words[p][t]); }
};

// An E4M3 code with its sign in bit 15 and the rest in bits 13-7 is the FP16 number code * 2^-8. The subnormals of FP16
// convert at full speed.
struct Fp8 : Decoder<NINFER_FP8> {
  explicit Fp8(const Strip& strip) : Decoder(strip) {
    if (strip.layout.groups) scale_ *= load(strip.scales<float>(0));
  }

  Floats scale(int) const { return scale_; }

  Columns pair(int t, int p) const {
    const Words word = sort_halves(words[p / 2][t]);
    const Words halves = p % 2 ? merge(0x07800780, word << 7, merge(0x80008000, word << 4, word >> 1)) & 0xBF80BF80
                               : merge(0x80008000, word, word << 3) & 0xBF80BF80;
    const auto* even = reinterpret_cast<const uint16_t*>(&halves);
    return {load_fp16(even), load_fp16(even + kLanes)};
  }

 private:
  Floats scale_ = splat(0x1p8f);
};

// Twice an E2M1 code is an integer.
class Nvfp4 : public Decoder<NINFER_NVFP4> {
  // Looks up an index whose bits at these places are the code's, from the lowest to the sign.
  template <class Table, int kLow, int kMiddle, int kHigh, int kSign>
  static constexpr Table kDoubled = tabulate<Table>([](int index) {
    constexpr int kMagnitudes[] = {0, 1, 2, 3, 4, 6, 8, 12};
    const int magnitude = kMagnitudes[(index >> kLow & 1) + (index >> kMiddle & 1) * 2 + (index >> kHigh & 1) * 4];
    return index >> kSign & 1 ? -magnitude : magnitude;
  });

 public:
#if defined(__AVX512F__)
  // Brings each code's bits into the lowest five of its half, and looks them up.
  Shorts pair(int t, int p) const {
    // For __builtin_shuffle, the compiler picks the instruction for two tables, which costs three times as much.
    const auto look_up = [](Shorts table, Words indices) {
      return Shorts(_mm512_permutexvar_epi16(__m512i(indices), __m512i(table)));
    };
    const Words word = words[p / 4][t];
    if (p % 4 == 3) return look_up(kDoubled<Shorts, 0, 3, 4, 1>, merge(0x00030003, word >> 10, word));
    constexpr int kFirstBits[] = {6, 0, 12};
    const Words codes = merge(0x82088208, rotate_right(word, 6), word);
    return look_up(kDoubled<Shorts, 0, 1, 2, 3>, codes >> kFirstBits[p % 4]);
  }

  static constexpr float kCodeUnit = 0.5;
#elif defined(__AVX2__)
  // A code has bits in two bytes. One multiplication shifts them each by its own amount into bits 11-8, so the value is
  // looked up into the high byte, where it needs no extension of the sign. Sums of 16 products still fit in 31 bits.
  Shorts pair(int t, int p) const {
    const auto look_up = [](Bytes table, Words bits, int low_shift, int high_shift) {
      const __m256i factors = _mm256_set1_epi16(1 << low_shift | 0x100 << high_shift);
      return Shorts(_mm256_shuffle_epi8(__m256i(table), _mm256_maddubs_epi16(factors, __m256i(bits))));
    };
    constexpr Bytes kNextBytes = tabulate<Bytes>([](int i) { return i / 4 * 4 + (i + 1) % 4; });
    const Words word = words[p / 4][t];
    if (p % 4 == 3) return look_up(kDoubled<Bytes, 0, 2, 3, 1>, word & 0x0C180C18, 7, 6);
    const Words placed = p % 4 == 0   ? word >> 2
                         : p % 4 == 1 ? word << 4
                                      : Words(__builtin_shuffle(Bytes(word), kNextBytes));
    return look_up(kDoubled<Bytes, 0, 1, 2, 3>, placed & 0x20702070, 4, 6);
  }

  static constexpr float kCodeUnit = 0.5 / 256;
#else
  // Places each code as the GPU does, with its sign in bit 15 and the rest in bits 8-6.
  Shorts pair(int t, int p) const {
    const Words word = words[p / 4][t];
    const Shorts placed = Shorts(p % 4 == 0   ? word
                                 : p % 4 == 1 ? word << 6
                                 : p % 4 == 2 ? rotate_right(word, 6)
                                              : merge(0x00400040, word >> 4, word << 4));
    const Shorts code = placed >> 6 & 7, sign = placed >> 15;
    return ((code + ((code - 4) & (code > 4)) + (2 & (code > 6))) ^ sign) - sign;
  }

  static constexpr float kCodeUnit = 0.5;
#endif

  // A scale is E5M3 with a bias of 9, which comes out of scale() too small by 2^22. The row's is too large by 2^20.
  static constexpr float kFactor = 4 * kCodeUnit;

  explicit Nvfp4(const Strip& strip)
      : Decoder(strip), scales_(load_as<Words>(strip.tile() + kPieceBytes + 4 * strip.place)) {}

  Floats scale(int quarter) const {
    const Words placed = rotate_right(scales_, quarter / 2 * 8 + (quarter % 2 ? 0 : 16));
    return Floats(merge(0x0FF00000, placed, Words{} + ((127 - 9 - 22) << 23)));
  }

 private:
  Words scales_;
};

template <int kFormat>
class Integer : public Decoder<kFormat> {
 public:
  explicit Integer(const Strip& strip) : Decoder<kFormat>(strip) {
    for (int half = 0; half < 2; half++) {
      scales_[half] = load_fp16(strip.scales<uint16_t>(2 * half));
      Words zeros = Words{} + (1 << (kBits - 1));
      if (strip.layout.has_zeros)
        zeros = load_widened(strip.step + strip.layout.zeros_offset + strip.group_place(2 * half));
      zeros_[half] = Shorts(zeros | zeros << 16);
    }
  }

  Floats scale(int quarter) const { return scales_[quarter / 2]; }

  Shorts pair(int t, int p) const {
    const int bit = p * kBits, left = 16 - bit % 16;
    Words codes = this->words[bit / 16][t] >> bit % 16;
    if (left < kBits) codes = merge(((1 << left) - 1) * 0x00010001, codes, this->words[bit / 16 + 1][t] << left);
    return Shorts(codes & ((1u << kBits) - 1) * 0x00010001) - zeros_[p / 4];
  }

 private:
  static constexpr int kBits = code_bits(kFormat);

  Floats scales_[2];
  Shorts zeros_[2];
};

// Calls body.operator()<Format, Arithmetic>() with the decoder of that format, and the best arithmetic for it.
auto with_decoder(int format, auto body) {
  const auto in_fixed_point = [&]<class Format>(std::type_identity<Format>) {
    if constexpr (kLanes >= 8) {
      if (has_vnni()) return body.template operator()<Format, FixedPoint<true>>();
    }
    return body.template operator()<Format, FixedPoint<false>>();
  };
  if (format == NINFER_BF16) return body.template operator()<Bf16, FloatingPoint>();
  if (format == NINFER_NVFP4) return in_fixed_point(std::type_identity<Nvfp4>());
  if (format == NINFER_INT4) return in_fixed_point(std::type_identity<Integer<NINFER_INT4>>());
  if (format == NINFER_INT5) return in_fixed_point(std::type_identity<Integer<NINFER_INT5>>());
  if (format == NINFER_INT6) return in_fixed_point(std::type_identity<Integer<NINFER_INT6>>());
  if (format == NINFER_INT8) return in_fixed_point(std::type_identity<Integer<NINFER_INT8>>());
  return body.template operator()<Fp8, FloatingPoint>();
}

}  // namespace ninfer::cpu::NINFER_ISA::tiled
