#include "matrix.h"

#include <algorithm>
#include <cmath>
#include <new>
#include <vector>

namespace bigbird {
namespace {

constexpr std::align_val_t kCacheLine{64};

// Memory that this thread's earlier tasks gave back. The allocator would return it to the system,
// and fresh pages cost more than a tile's arithmetic.
class Spares {
 public:
  Spares() { blocks_.reserve(kMostBlocks); }
  ~Spares() {
    for (const Block& block : blocks_) operator delete(block.data, kCacheLine);
  }

  float* take(Index size) {
    for (auto block = blocks_.end(); block != blocks_.begin();) {
      if ((--block)->size != size) continue;
      float* data = block->data;
      blocks_.erase(block);
      return data;
    }
    return static_cast<float*>(operator new(size * sizeof(float), kCacheLine));
  }

  void give_back(float* data, Index size) {
    if (size > kLargest) return operator delete(data, kCacheLine);
    if (blocks_.size() == kMostBlocks) {
      operator delete(blocks_.front().data, kCacheLine);
      blocks_.erase(blocks_.begin());
    }
    blocks_.push_back({data, size});
  }

 private:
  static constexpr size_t kMostBlocks = 32;
  static constexpr Index kLargest = 1 << 18;
  struct Block {
    float* data;
    Index size;
  };
  std::vector<Block> blocks_;
};

thread_local Spares spares;

// A register tile: as many sums as fit beside one row of b and one number of a.
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kTileVectors = 4, kTileSums = 24;
#else
constexpr int kTileVectors = 2, kTileSums = 12;
#endif

enum class Write { kSet, kAdd, kBlend };

struct Product {
  Factor a;
  Matrix b, c;
  Sizes sizes;
  const float *old_weight, *new_weight;
  Upcoming* upcoming;
};

template <Write kWrite, int kRows, int kVectors>
[[gnu::noinline]] void register_tile(const Product& p, Index row, Index column) {
  const Index row_step = p.a.row_step, depth_step = p.a.depth_step, b_stride = p.b.stride;
  const float* a = p.a.data + row * row_step;
  const float* b = p.b.data + column;
  Vec sums[kRows][kVectors] = {};
  auto step = [&] {
#pragma GCC unroll 12
    for (int m = 0; m < kRows; ++m) {
      Vec x = splat(a[m * row_step]);
#pragma GCC unroll 4
      for (int n = 0; n < kVectors; ++n) sums[m][n] += x * load(b + n * kLanes);
    }
    a += depth_step, b += b_stride;
  };
  const Index steps = p.upcoming ? p.upcoming->steps_per_row : p.sizes.depth;
  for (Index left = p.sizes.depth; left > 0; left -= steps) {
    if (p.upcoming && !p.upcoming->soon.fetch_row()) p.upcoming->later.fetch_row();
    for (Index k = std::min<Index>(left, steps); k > 0; --k) step();
  }
  const Matrix c = p.c.from(row, column);
  const float *old_weight = p.old_weight, *new_weight = p.new_weight;
#pragma GCC unroll 12
  for (int m = 0; m < kRows; ++m) {
#pragma GCC unroll 4
    for (int n = 0; n < kVectors; ++n) {
      float* to = c[m] + n * kLanes;
      Vec sum = sums[m][n];
      if constexpr (kWrite == Write::kAdd) sum += load(to);
      if constexpr (kWrite == Write::kBlend) {
        Index at = column + n * kLanes;
        sum = load(to) * load(old_weight + at) + sum * load(new_weight + at);
      }
      store(to, sum);
    }
  }
}

// The rows from `row` on, in the tallest tiles that fit.
template <Write kWrite, int kRows, int kVectors>
void down_the_rows(const Product& p, Index row, Index column) {
  for (; row + kRows <= p.sizes.rows; row += kRows) {
    register_tile<kWrite, kRows, kVectors>(p, row, column);
  }
  if constexpr (kRows > 1) down_the_rows<kWrite, (kRows > 4 ? 4 : 1), kVectors>(p, row, column);
}

// The columns from `column` on, in the widest tiles that fit.
template <Write kWrite, int kVectors = kTileVectors>
void across_the_columns(const Product& p, Index column = 0) {
  constexpr int kRows = kTileSums / kVectors > 8 ? 8 : kTileSums / kVectors;
  for (; column + kVectors * kLanes <= padded(p.sizes.columns); column += kVectors * kLanes) {
    down_the_rows<kWrite, kRows, kVectors>(p, 0, column);
  }
  if constexpr (kVectors > 1) across_the_columns<kWrite, kVectors / 2>(p, column);
}

}  // namespace

Scratch::Scratch(Index rows, Index columns) : size_(rows * padded(columns)) {
  data = spares.take(size_);
  stride = padded(columns);
  prefer_huge_pages(data, size_ * sizeof(float));
#ifndef NDEBUG
  fill(NAN);  // So that a test sees any use of a number that was never written.
#endif
}

Scratch::~Scratch() { spares.give_back(data, size_); }

void Scratch::fill(float value) const {
  float* to = data;
  for (Index i = 0, size = size_; i < size; i += kLanes) store(to + i, splat(value));
}

void multiply(Factor a, Matrix b, Matrix c, Sizes sizes, Upcoming* upcoming) {
  across_the_columns<Write::kSet>({a, b, c, sizes, nullptr, nullptr, upcoming});
}

void multiply_add(Factor a, Matrix b, Matrix c, Sizes sizes, Upcoming* upcoming) {
  across_the_columns<Write::kAdd>({a, b, c, sizes, nullptr, nullptr, upcoming});
}

void multiply_blend(Factor a, Matrix b, Matrix c, Sizes sizes, const float* old_weight,
                    const float* new_weight, Upcoming* upcoming) {
  across_the_columns<Write::kBlend>({a, b, c, sizes, old_weight, new_weight, upcoming});
}

void copy_rows(Matrix from, const bool* mask, Index rows, Index columns, float scale, Matrix to) {
  for (Index r = 0; r < rows; ++r) {
    for (Index c = 0; c < columns; c += kLanes) {
      store(to[r] + c, mask[r] ? load_up_to(from[r] + c, columns - c) * scale : Vec{});
    }
  }
}

void transpose(Matrix from, Index rows, Index columns, Matrix to) {
  for (Index r = 0; r < rows; r += kLanes) {
    for (Index c = 0; c < columns; c += kLanes) {
      Vec square[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) square[i] = r + i < rows ? load(from[r + i] + c) : Vec{};
      transpose_square(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) store(to[c + i] + r, square[i]);
    }
  }
}

void store_rows(Matrix from, const float* scales, Index rows, Index columns, Matrix to) {
  for (Index r = 0; r < rows; ++r) {
    float scale = scales ? scales[r] : 1;
    for (Index c = 0; c < columns; c += kLanes) {
      store_up_to(to[r] + c, columns - c, scale == 0 ? Vec{} : load(from[r] + c) * scale);
    }
  }
}

void zero_rows(Matrix matrix, Index rows, Index columns) {
  for (Index r = 0; r < rows; ++r) std::fill_n(matrix[r], columns, 0.f);
}

}  // namespace bigbird
