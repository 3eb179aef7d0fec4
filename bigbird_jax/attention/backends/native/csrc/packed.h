// Products of a few rows with a matrix that was laid out for them, in float32 or in int8.
#pragma once

#include <vector>

#include "matrix.h"

namespace bigbird {

// A narrow matrix in one piece, whose width is a multiple of 16. A product walks down it in steps.
// In float32 a step is one row. In int8 it is two rows, interleaved, and each column has a scale.
struct Panel {
  const char* data;
  const float* scales;  // Null for float32.
  Index steps, width;

  Index step_bytes() const { return width * (scales ? 2 : 4); }
  Index bytes() const { return steps * step_bytes(); }
};

// Panels of one shape, as attention/packed.py lays them out.
class Panels {
 public:
  Panels(const Array& values, const Array& scales);

  Panel operator[](Index i) const {
    const float* scales = first_.scales ? first_.scales + i * first_.width : nullptr;
    return {first_.data + i * first_.bytes(), scales, first_.steps, first_.width};
  }

 private:
  Panel first_;
};

// A product's left factor, with four bytes for each step. Against int8, each row is rounded to 16
// bits with a scale of its own. That loses next to nothing, and still lets integers multiply.
class Rows {
 public:
  Rows(Index most_rows, const Panel& like);

  void clear() { results_.clear(); }
  // Adds a row of `count` numbers, whose products go to `result`.
  void add(const float* row, Index count, float* result);

  // Writes the products with the panel into the results, from `column` on, or adds them there.
  // `next` is the memory that the caller will read afterwards, or null.
  void multiply(const Panel& panel, Index column, bool accumulate, const char* next) const;

 private:
  bool as_integers_;
  Index length_;
  Scratch numbers_;
  std::vector<float> scales_;
  std::vector<float*> results_;
};

}  // namespace bigbird
