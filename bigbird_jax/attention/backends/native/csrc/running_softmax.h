// Softmax attention of one tile of queries, a tile of keys at a time (Dao et al. 2022, algorithm
// 1).
#pragma once

#include "softmax.h"

namespace bigbird {

// Where each query's total weight goes, in units of exp(top), and that top.
struct Weights {
  float *total, *top;

  Weights from(Index i) const { return total ? Weights{total + i, top + i} : *this; }

  void clear(Index count) const {
    if (total) std::fill_n(total, count, 0.f), std::fill_n(top, count, kEmpty);
  }
};

class RunningSoftmax {
 public:
  // `output` has a row for each of the queries, of which there is at least one.
  RunningSoftmax(const Head& head, Span queries, Matrix output);

  // Takes in these blocks. `cells` is null, or has block_size places for each slot's own weight.
  void attend(Columns columns, Weights cells = {});

  // Writes the weighted means of the values, and the weights. Masked queries get 0 and no weight.
  void write_means(Weights weights);

  // Merges the weighted sums of the values into those that the output holds, and so the weights.
  void merge_sums(Weights weights);

 private:
  void add(Span keys, Span next, Weights cell);
  Vec largest(Index t, Index keys) const;
  Vec exponentiate(Index t, Index keys, Vec top) const;
  Matrix finish();

  const Head& head_;
  Queries queries_;
  Keys keys_;
  Matrix output_;
  Upcoming upcoming_;
  Scratch tile_, sums_;  // [keys, queries] and [dim, queries]
  alignas(Vec) float total_[kTile], top_[kTile];
};

}  // namespace bigbird
