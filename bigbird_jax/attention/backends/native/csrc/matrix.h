// Small matrices: views, scratch memory, copies and the one product that every kernel uses.
#pragma once

#include <algorithm>

#include "simd.h"

namespace bigbird {

// Rows of floats, `stride` apart, that someone else owns.
struct Matrix {
  float* data = nullptr;
  Index stride = 0;

  float* operator[](Index row) const { return data + row * stride; }
  Matrix from(Index row, Index column = 0) const { return {(*this)[row] + column, stride}; }
};

// A matrix that owns its memory, with rows of whole vectors. Its contents start out undefined.
class Scratch : public Matrix {
 public:
  Scratch(Index rows, Index columns);
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  void fill(float value) const;

 private:
  Index size_;
};

// A product's left factor. It is read one number at a time, so any two steps will do.
struct Factor {
  const float* data;
  Index row_step, depth_step;
};

inline Factor plain(Matrix m) { return {m.data, m.stride, 1}; }
inline Factor transposed(Matrix m) { return {m.data, 1, m.stride}; }

// a is rows x depth and b is depth x columns. b and c must have room for whole vectors.
struct Sizes {
  Index rows, depth, columns;
};

// Asks the cache for a row.
inline void fetch(const float* row, Index columns) {
  for (Index i = 0; i < columns; i += 16) __builtin_prefetch(row + i);
}

// For a loop down the first `rows` rows that is now at `row`. One head's rows lie too far apart for
// the processor to see the pattern.
inline void fetch_ahead(Matrix matrix, Index row, Index rows, Index columns) {
  fetch(matrix[std::min(row + 16, rows - 1)], columns);
}

// Rows that will be needed, first come first served.
class RowQueue {
 public:
  // Rows that do not fit in the queue are dropped.
  void add(Matrix matrix, Index rows, Index columns) {
    if (rows > 0 && added_ - fetched_ < kRoom) queue_[added_++ % kRoom] = {matrix, rows, columns};
  }

  // Asks the cache for one row. Returns whether there was one.
  bool fetch_row() {
    if (fetched_ == added_) return false;
    Rows& first = queue_[fetched_ % kRoom];
    fetch(first.matrix.data, first.columns);
    if (--first.count == 0) {
      ++fetched_;
    } else {
      first.matrix.data += first.matrix.stride;
    }
    return true;
  }

 private:
  static constexpr size_t kRoom = 8;
  struct Rows {
    Matrix matrix;
    Index count, columns;
  };
  Rows queue_[kRoom];
  size_t added_ = 0, fetched_ = 0;
};

// What a product fetches, a row at a time between its own instructions. Asked for all at once, the
// rows would stall the core as a miss does. `later` is served only while `soon` is empty.
struct Upcoming {
  RowQueue soon, later;
  Index steps_per_row = 8;  // Steps of a product's innermost loop.
};

// c = a b
void multiply(Factor a, Matrix b, Matrix c, Sizes sizes, Upcoming* upcoming = nullptr);
// c += a b
void multiply_add(Factor a, Matrix b, Matrix c, Sizes sizes, Upcoming* upcoming = nullptr);
// c = c * old_weight + (a b) * new_weight, with two weights for each column
void multiply_blend(Factor a, Matrix b, Matrix c, Sizes sizes, const float* old_weight,
                    const float* new_weight, Upcoming* upcoming = nullptr);

// Copies `from`, times `scale`, with 0 in the rows that `mask` hides and in the last vector's rest.
void copy_rows(Matrix from, const bool* mask, Index rows, Index columns, float scale, Matrix to);

// The reverse: writes only the rows x columns numbers of `to`. With `scales`, row r is multiplied
// by scales[r], and is 0 where that is 0.
void store_rows(Matrix from, const float* scales, Index rows, Index columns, Matrix to);

// From scratch to scratch. `to` needs padded(columns) rows, and gets 0 in its last vector's rest.
void transpose(Matrix from, Index rows, Index columns, Matrix to);

void zero_rows(Matrix matrix, Index rows, Index columns);

}  // namespace bigbird
