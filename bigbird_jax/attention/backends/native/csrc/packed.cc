#include "packed.h"

#include <algorithm>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace bigbird {
namespace {

// A tile's sums fill most of the registers.
constexpr int kMostRows = 6;
constexpr int kMostVectors = kLanes == 16 ? 4 : 2;
// So many steps of the largest integers, 2 * 32767 * 127 each, still fit in 32 bits.
constexpr Index kStepsAtOnce = 256;
constexpr Index kLineBytes = 64, kLookAhead = 4096;

template <class T>
T read(const void* from) {
  T x;
  std::memcpy(&x, from, sizeof x);
  return x;
}

struct Floats {
  using Sum = Vec;
  static constexpr Index kBytes = 4 * kLanes;

  static Vec weights(const char* from) { return read<Vec>(from); }
  static Vec broadcast(const float* from) { return splat(*from); }
  static Vec add_product(Vec sum, Vec a, Vec b) { return sum + a * b; }
};

// Each lane holds two 16-bit numbers, and sums their two products.
struct Pairs {
  using Sum = Ints;
  static constexpr Index kBytes = 2 * kLanes;

  static Ints broadcast(const float* from) { return read<int32_t>(from) + Ints{}; }

#if defined(__AVX512BW__)
  static Ints weights(const char* from) { return (Ints)_mm512_cvtepi8_epi16(read<__m256i>(from)); }
  static Ints add_product(Ints sum, Ints a, Ints b) {
    return sum + (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
  }
#elif defined(__AVX2__)
  static Ints weights(const char* from) { return (Ints)_mm256_cvtepi8_epi16(read<__m128i>(from)); }
  static Ints add_product(Ints sum, Ints a, Ints b) {
    return sum + (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
  }
#else
  using Bytes = int8_t __attribute__((vector_size(2 * kLanes)));
  using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
  static Ints weights(const char* from) {
    return (Ints) __builtin_convertvector(read<Bytes>(from), Shorts);
  }
  static Ints add_product(Ints sum, Ints a, Ints b) {
    auto low = [](Ints x) { return ((x & 0xFFFF) ^ 0x8000) - 0x8000; };
    return sum + low(a) * low(b) + (a >> 16) * (b >> 16);
  }
#endif
};

#if defined(__AVX512BW__)
// VNNI multiplies and adds in one instruction. As assembly, it needs no build of its own.
struct FusedPairs : Pairs {
  static Ints add_product(Ints sum, Ints a, Ints b) {
    asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }
};
bool has_fused_pairs() { return __builtin_cpu_supports("avx512vnni"); }
#else
using FusedPairs = Pairs;
bool has_fused_pairs() { return false; }
#endif

// Some rows, times some steps of some of a panel's columns.
struct Tile {
  Matrix rows;
  const float* row_scales;
  Panel weights;
  float* const* results;
  Index column;
  bool accumulate;
  // With each line that it reads, the tile asks the cache for this address, and moves it on.
  uintptr_t ahead;
  Index ahead_step;
};

template <class Number, int kRows, int kVectors>
void multiply_tile(const Tile& tile) {
  typename Number::Sum sums[kRows][kVectors] = {}, weights[kVectors];
  constexpr Index kLines = (kVectors * Number::kBytes + kLineBytes - 1) / kLineBytes;
  const Index step_bytes = tile.weights.step_bytes();
  const char* from = tile.weights.data;
  uintptr_t ahead = tile.ahead;
  for (Index step = 0; step < tile.weights.steps; ++step) {
#pragma GCC unroll 4
    for (Index line = 0; line < kLines; ++line) {
      __builtin_prefetch(reinterpret_cast<const char*>(ahead + line * kLineBytes), 0, 2);
    }
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) weights[v] = Number::weights(from + v * Number::kBytes);
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r) {
      auto x = Number::broadcast(tile.rows[r] + step);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v)
        sums[r][v] = Number::add_product(sums[r][v], x, weights[v]);
    }
    from += step_bytes, ahead += tile.ahead_step;
  }
#pragma GCC unroll 6
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      Vec y = __builtin_convertvector(sums[r][v], Vec);
      if (tile.weights.scales) y *= load(tile.weights.scales + v * kLanes) * tile.row_scales[r];
      float* to = tile.results[r] + tile.column + v * kLanes;
      store(to, tile.accumulate ? load(to) + y : y);
    }
  }
}

template <class Number, int kVectors, int kRows = kMostRows>
void multiply_rows(const Tile& tile, Index rows) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return multiply_rows<Number, kVectors, kRows - 1>(tile, rows);
  }
  multiply_tile<Number, kRows, kVectors>(tile);
}

// All of the panel's columns: in the widest tiles, and any that are left a vector at a time.
template <class Number>
void multiply_columns(Tile tile, Index rows) {
  for (Index left = tile.weights.width / kLanes; left > 0;) {
    Index vectors = left >= kMostVectors ? kMostVectors : 1;
    vectors > 1 ? multiply_rows<Number, kMostVectors>(tile, rows)
                : multiply_rows<Number, 1>(tile, rows);
    left -= vectors, tile.column += vectors * kLanes;
    tile.weights.data += vectors * Number::kBytes, tile.ahead += vectors * Number::kBytes;
    if (tile.weights.scales) tile.weights.scales += vectors * kLanes;
  }
}

// Writes `length` 16-bit integers, with 0 after the row's own, and returns their unit.
// The unit is NaN if the row holds NaN or infinity, so that those still show in the product.
float round_to_integers(const float* row, Index count, Index length, float* to) {
  Vec largest{}, poison{};
  for (Index i = 0; i < count; i += kLanes) {
    Vec x = load_up_to(row + i, count - i);
    largest = max(largest, max(x, -x)), poison += x * 0.f;
  }
  float top = std::max(max_lanes(largest), 1e-30f), factor = 32767 / top;
  using Shorts = int16_t __attribute__((vector_size(2 * kLanes)));
  for (Index i = 0; i < length; i += kLanes) {
    // Adding 1.5 * 2^23 leaves the nearest integer in the lowest bits.
    Vec shifted = (i < count ? load_up_to(row + i, count - i) : Vec{}) * factor + 12582912.f;
    Shorts rounded = __builtin_convertvector((Ints)shifted, Shorts);
    std::memcpy(to + i / 2, &rounded, sizeof rounded);
  }
  return top / 32767 + sum_lanes(poison);
}

}  // namespace

Panels::Panels(const Array& values, const Array& scales) {
  Index rank = values.shape.size(), numbers = values.shape[rank - 1];
  const float* first_scales = scales.as<float>();
  first_ = {values.data, first_scales, values.shape[rank - 2],
            first_scales ? numbers / 2 : numbers};
}

Rows::Rows(Index most_rows, const Panel& like)
    : as_integers_(like.scales),
      length_(as_integers_ ? 2 * like.steps : like.steps),
      numbers_(most_rows, like.steps),
      scales_(most_rows) {
  results_.reserve(most_rows);
}

void Rows::add(const float* row, Index count, float* result) {
  float* to = numbers_[results_.size()];
  if (as_integers_) {
    scales_[results_.size()] = round_to_integers(row, count, length_, to);
  } else {
    std::copy_n(row, count, to);
  }
  results_.push_back(result);
}

void Rows::multiply(const Panel& panel, Index column, bool accumulate, const char* next) const {
  static const auto of_integers =
      has_fused_pairs() ? multiply_columns<FusedPairs> : multiply_columns<Pairs>;
  const Index count = results_.size(), tiles = ceil_div(count, kMostRows);
  for (Index first = 0; first < panel.steps; first += kStepsAtOnce) {
    Panel part = panel;
    part.data += first * panel.step_bytes();
    part.steps = std::min(kStepsAtOnce, panel.steps - first);
    const char* after = first + part.steps < panel.steps ? part.data + part.bytes() : next;
    // A lone tile waits for memory, and looks a little ahead. Several are busy with the part in
    // the cache, and meanwhile each fetches a share of the one after it.
    bool is_streaming = tiles == 1 && part.bytes() > kLookAhead;
    auto ahead =
        is_streaming ? uintptr_t(part.data) + kLookAhead : uintptr_t(after ? after : part.data);
    for (Index t = 0; t < tiles; ++t) {
      Index row = t * count / tiles, rows = (t + 1) * count / tiles - row;
      Index ahead_step = part.step_bytes() / tiles;
      Tile tile{numbers_.from(row, first),
                &scales_[row],
                part,
                &results_[row],
                column,
                accumulate || first > 0,
                ahead + t * ahead_step * part.steps,
                ahead_step};
      as_integers_ ? of_integers(tile, rows) : multiply_columns<Floats>(tile, rows);
    }
  }
}

}  // namespace bigbird
