// The widest vector that this build's instruction set has, and the few functions needed of it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <limits>
#include <utility>

#if defined(__AVX512F__)
#include <immintrin.h>
#endif

#include "call.h"

namespace bigbird {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));

constexpr float kInfinity = std::numeric_limits<float>::infinity();
// The log-scale of a sum over no keys, as `EMPTY` is in Python.
constexpr float kEmpty = -1e30f;

// The least number of lanes, in whole vectors, that holds n.
inline Index padded(Index n) { return ceil_div(n, kLanes) * kLanes; }

inline Vec load(const float* from) {
  Vec x;
  std::memcpy(&x, from, sizeof x);
  return x;
}

inline void store(float* to, Vec x) { std::memcpy(to, &x, sizeof x); }

// These two touch only the first `count` numbers, where a row ends within a vector.
inline Vec load_up_to(const float* from, Index count) {
  if (count >= kLanes) return load(from);
  Vec x{};
  std::memcpy(&x, from, count * sizeof(float));
  return x;
}

inline void store_up_to(float* to, Index count, Vec x) {
  if (count >= kLanes) return store(to, x);
  std::memcpy(to, &x, count * sizeof(float));
}

// x - 0 is x even for -0, so the compiler drops the subtraction.
inline Vec splat(float x) { return x - Vec{}; }

// b, if either is NaN.
inline Vec max(Vec a, Vec b) { return a > b ? a : b; }

inline Ints lane_numbers() {
  Ints numbers{};
  for (int i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers;
}

inline float sum_lanes(Vec x) {
  using Four = float __attribute__((vector_size(16)));
  Four parts[kLanes / 4], sum{};
  std::memcpy(parts, &x, sizeof x);
  for (Four part : parts) sum += part;
  return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

inline float max_lanes(Vec x) {
  using Four = float __attribute__((vector_size(16)));
  Four parts[kLanes / 4];
  std::memcpy(parts, &x, sizeof x);
  Four top = parts[0];
  for (Four part : parts) top = part > top ? part : top;
  return std::max(std::max(top[0], top[2]), std::max(top[1], top[3]));
}

// Of two rows of scratch, whose last vectors are filled out with 0.
inline float dot(const float* a, const float* b, Index count) {
  Vec sum{};
  for (Index i = 0; i < count; i += kLanes) sum += load(a + i) * load(b + i);
  return sum_lanes(sum);
}

// 2^f for |f| <= 1/2, within 2e-7. It is exactly 1 at 0.
inline Vec exp2_near_zero(Vec f) {
  Vec p = 9.675541e-3f + f * 1.327647e-3f;
  return 1.f + f * (.6931472f + f * (.2402212f + f * (5.550713e-2f + f * p)));
}

// e^x for x <= 88. It is 0 at -infinity and where it would be subnormal, and NaN at NaN.
inline Vec exp(Vec x) {
  constexpr float kLog2E = 1.44269504f;
  // Adding this leaves the nearest integer in the lowest bits, with the exponent's bias of 127.
  constexpr float kRound = 12582912.f + 127;
  // At this floor the integer is -127, whose power of 2 is built as 0 below.
  x = max(splat(-88.f), x);
  Vec shifted = x * kLog2E + kRound;
  Vec whole = shifted - kRound;
  Vec power = exp2_near_zero(x * kLog2E - whole);
#if defined(__AVX512F__)
  return _mm512_maskz_scalef_ps(0xFFFF, power, whole);
#else
  using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
  return power * (Vec)((Bits)shifted << 23);
#endif
}

// a[0], b[0], a[1], b[1], ... from the lower halves of a and b, or from the upper ones.
template <int kHalf, int... kLane>
inline Vec interleave(Vec a, Vec b, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (kHalf * kLanes / 2 + kLane / 2 + kLane % 2 * kLanes)...);
#else
  return __builtin_shuffle(a, b, Ints{(kHalf * kLanes / 2 + kLane / 2 + kLane % 2 * kLanes)...});
#endif
}

// Transposes a square of kLanes rows, by shuffling them perfectly log2(kLanes) times.
[[gnu::always_inline]] inline void transpose_square(Vec (&rows)[kLanes]) {
  constexpr auto lanes = std::make_integer_sequence<int, kLanes>();
#pragma GCC unroll 4
  for (int round = 0; round < __builtin_ctz(kLanes); ++round) {
    Vec next[kLanes];
#pragma GCC unroll 8
    for (int i = 0; i < kLanes / 2; ++i) {
      next[2 * i] = interleave<0>(rows[i], rows[i + kLanes / 2], lanes);
      next[2 * i + 1] = interleave<1>(rows[i], rows[i + kLanes / 2], lanes);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) rows[i] = next[i];
  }
}

}  // namespace bigbird
