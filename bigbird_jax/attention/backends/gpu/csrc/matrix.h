// Tiles of 64 tokens in shared memory, and their products. Each of a job's four warps owns 16 rows
// of every result.
#pragma once

#ifdef __CUDACC__
#include "device.h"
#else
#include "emulator/device.h"
#endif

namespace bigbird {

constexpr int kTile = 64;
constexpr int kHeadDim = BIGBIRD_HEAD_DIM;
static_assert(kHeadDim % 8 == 0 && kHeadDim <= 128, "Rows are copied in chunks of 8 numbers.");
// A product takes 16 channels in a step. Those past the head's size are zeros.
constexpr int kSteps = (kHeadDim + 15) / 16;
constexpr int kChunksInRow = kHeadDim <= 64 ? 8 : 16;
constexpr int kTileBytes = kTile * kChunksInRow * 16;

DEVICE int lane() { return thread() % 32; }
DEVICE int warp() { return thread() / 32; }

// A tile's chunks are shuffled within each row, so that a chunk of eight successive rows lies in
// eight different groups of banks.
DEVICE Address chunk_at(Address tile, int row, int chunk) {
  return tile + (row * kChunksInRow + (chunk ^ (row & 7))) * 16;
}

// A thread's share of its warp's float32 [16, 8 * kGroups], as the tensor cores lay it out.
template <int kGroups>
struct Sums {
  static constexpr int kSize = 4 * kGroups;
  float x[kGroups][4] = {};

  DEVICE float& operator[](int i) { return x[i / 4][i % 4]; }
  DEVICE float operator[](int i) const { return x[i / 4][i % 4]; }
};

using Scores = Sums<kTile / 8>;
using Channels = Sums<2 * kSteps>;

// Where element i of a thread's `Sums` lies in the tile. A thread has two rows, its halves.
DEVICE constexpr int half_of(int i) { return i / 2 % 2; }
DEVICE int row_of_half(int half) { return 16 * warp() + lane() / 4 + 8 * half; }
DEVICE int row_of(int i) { return row_of_half(half_of(i)); }
DEVICE int column_of(int i) { return 2 * (lane() % 4) + i / 4 * 8 + i % 2; }

// Four neighbouring lanes share a row.
DEVICE float row_max(float x) {
  x = larger(x, from_partner(x, 1));
  return larger(x, from_partner(x, 2));
}

DEVICE float row_sum(float x) {
  x += from_partner(x, 1);
  return x + from_partner(x, 2);
}

DEVICE float warp_sum(float x) {
#pragma unroll
  for (int flip = 1; flip < 32; flip *= 2) x += from_partner(x, flip);
  return x;
}

// A warp's rows of a tile, as the left side of a product.
struct SharedRows {
  Address tile;

  DEVICE void get(Word (&x)[4], int step) const {
    load_matrices(x, chunk_at(tile, 16 * warp() + lane() % 16, 2 * step + lane() / 16));
  }
};

// The same, kept in registers where there are enough.
struct HeldRows {
  Word held[kSteps][4];

  DEVICE explicit HeldRows(Address tile) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) SharedRows{tile}.get(held[step], step);
  }

  DEVICE void get(Word (&x)[4], int step) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) x[i] = held[step][i];
  }
};

// The dot product of each of the warp's rows with each row of the tile.
template <class Rows>
DEVICE Scores dot_products(const Rows& rows, Address tile) {
  Scores result;
  int row = lane() / 16 * 8 + lane() % 8, chunk = lane() / 8 % 2;
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    Word left[4], right[4];
    rows.get(left, step);
#pragma unroll
    for (int j = 0; j < kTile / 16; ++j) {
      load_matrices(right, chunk_at(tile, 16 * j + row, 2 * step + chunk));
      multiply_add(result.x[2 * j], left, right[0], right[1]);
      multiply_add(result.x[2 * j + 1], left, right[2], right[3]);
    }
  }
  return result;
}

// sums += weights x tile. The weights are rounded to 16 bits, and never leave the registers.
DEVICE void add_weighted(Channels& sums, const Scores& weights, Address tile) {
#pragma unroll
  for (int step = 0; step < kTile / 16; ++step) {
    Word left[4], right[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      left[i] = pack(weights[8 * step + 2 * i], weights[8 * step + 2 * i + 1]);
    }
#pragma unroll
    for (int j = 0; j < kSteps; ++j) {
      load_matrices_transposed(right, chunk_at(tile, 16 * step + lane() % 16, 2 * j + lane() / 16));
      multiply_add(sums.x[2 * j], left, right[0], right[1]);
      multiply_add(sums.x[2 * j + 1], left, right[2], right[3]);
    }
  }
}

// Rounds the sums into a tile, each half times its factor.
DEVICE void write_tile(Address tile, const Channels& sums, float first, float second) {
#pragma unroll
  for (int i = 0; i < Channels::kSize; i += 2) {
    float factor = half_of(i) ? second : first;
    Address to = chunk_at(tile, row_of(i), i / 4) + 4 * (lane() % 4);
    write_shared(to, pack(sums[i] * factor, sums[i + 1] * factor));
  }
}

}  // namespace bigbird
