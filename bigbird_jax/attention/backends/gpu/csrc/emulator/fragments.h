// Which element of a matrix each lane holds, and the two 16-bit types.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <initializer_list>

namespace bigbird {

struct Place {
  int row, column;
};

// Element i of a lane's fragment in mma.m16n8k16, by the PTX manual's rules.
constexpr Place place_in_a(int lane, int i) {
  return {lane / 4 + (i & 2 ? 8 : 0), lane % 4 * 2 + i % 2 + (i >= 4 ? 8 : 0)};
}

constexpr Place place_in_b(int lane, int i) {
  return {lane % 4 * 2 + i % 2 + (i >= 2 ? 8 : 0), lane / 4};
}

constexpr Place place_in_c(int lane, int i) {
  return {lane / 4 + (i >= 2 ? 8 : 0), lane % 4 * 2 + i % 2};
}

// Element i of what ldmatrix.x4 gives a lane. Row r is the one that lane r pointed at.
constexpr Place place_in_loaded(int lane, int i, bool transposed) {
  int across = lane / 4, along = lane % 4 * 2 + i % 2;
  return {i / 2 * 8 + (transposed ? along : across), transposed ? across : along};
}

// The kernels and this emulator could share a misreading of the manual. So the rules are checked
// against a second source: the strides in CUTLASS's traits for these instructions, which are for
// lane % 4, lane / 4, and each bit of i.
constexpr int by_strides(int lane, int i, std::initializer_list<int> strides) {
  int digits[] = {lane % 4, lane / 4, i & 1, i >> 1 & 1, i >> 2}, sum = 0, digit = 0;
  for (int stride : strides) sum += stride * digits[digit++];
  return sum;
}

constexpr bool agrees_with_cutlass() {
  bool agrees = true;
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 8; ++i) {
      Place a = place_in_a(lane, i), b = place_in_b(lane, i % 4), c = place_in_c(lane, i % 4);
      Place plain = place_in_loaded(lane, i, false), turned = place_in_loaded(lane, i, true);
      agrees &= a.row + 16 * a.column == by_strides(lane, i, {32, 1, 16, 8, 128});
      agrees &= b.column + 8 * b.row == by_strides(lane, i, {16, 1, 8, 64});
      agrees &= c.row + 16 * c.column == by_strides(lane, i, {32, 1, 16, 8});
      // These two count bits.
      agrees &=
          128 * plain.row + 16 * plain.column == by_strides(lane, i, {32, 128, 16, 1024, 2048});
      agrees &=
          128 * turned.row + 16 * turned.column == by_strides(lane, i, {256, 16, 128, 1024, 2048});
    }
  }
  return agrees;
}

static_assert(agrees_with_cutlass());

template <class To, class From>
To same_bits(From x) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  std::memcpy(&result, &x, sizeof(x));
  return result;
}

#if BIGBIRD_BFLOAT16

inline float widen(uint16_t x) { return same_bits<float>(uint32_t(x) << 16); }

// To the nearest, and ties to even.
inline uint16_t narrow(float x) {
  uint32_t bits = same_bits<uint32_t>(x);
  return std::isnan(x) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

#else

inline float widen(uint16_t x) {
  uint32_t rest = x & 0x7fff;
  float size = same_bits<float>(rest << 13) * 0x1p112f;
  if (rest < 0x400) size = rest * 0x1p-24f;
  if (rest >= 0x7c00) size = rest == 0x7c00 ? INFINITY : NAN;
  return x >> 15 ? -size : size;
}

inline uint16_t narrow(float x) {
  uint32_t sign = std::signbit(x) << 15, bits = same_bits<uint32_t>(x = std::fabs(x));
  if (!(x < 65520)) return sign | (std::isnan(x) ? 0x7fff : 0x7c00);
  if (x < 0x1p-14f) return sign | std::lrint(x * 0x1p24f);
  return sign | (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
}

#endif

}  // namespace bigbird
