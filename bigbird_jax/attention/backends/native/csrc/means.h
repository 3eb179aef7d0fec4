// The mean of q or of k over each block's real tokens, and over the whole document's.
#pragma once

#include "problem.h"

namespace bigbird {

class Means {
 public:
  Means(const Head& head, Index blocks, Matrix x, const bool* mask, float scale)
      : of_blocks(blocks, head.dim),
        overall(1, head.dim),
        counts(blocks),
        head_(head),
        x_(x),
        mask_(mask),
        scale_(scale) {}

  Span tokens(Index block) const { return trimmed(head_.block(block, head_.keys), mask_); }

  // Call this for every block, and then `finish`.
  void measure(Index block) {
    Span span = tokens(block);
    counts[block] = std::count(mask_ + span.first, mask_ + span.end(), true);
    float* mean = of_blocks[block];
    const Index dim = head_.dim;
    std::fill_n(mean, of_blocks.stride, 0.f);
    for (Index t = span.first; t < span.end(); ++t) {
      fetch_ahead(x_, t, head_.keys, dim);
      for (Index d = 0; mask_[t] && d < dim; d += kLanes) {
        store(mean + d, load(mean + d) + load_up_to(x_[t] + d, dim - d) * scale_);
      }
    }
    for (Index d = 0; d < dim; ++d) mean[d] /= divisor(block);
  }

  void finish() {
    Index total = 0;
    overall.fill(0);
    for (size_t block = 0; block < counts.size(); ++block) {
      total += counts[block];
      for (Index d = 0; d < head_.dim; ++d) overall.data[d] += of_blocks[block][d] * counts[block];
    }
    for (Index d = 0; d < head_.dim; ++d) overall.data[d] /= std::max<Index>(total, 1);
  }

  // Copies a block's tokens, less `centre` if that is not null, with 0 for the masked ones.
  void copy(Span span, const float* centre, Matrix to) const {
    const Index dim = head_.dim;
    for (Index t = 0, token = span.first; t < span.count; ++t, ++token) {
      fetch_ahead(x_, token, head_.keys, dim);
      for (Index d = 0; d < dim; d += kLanes) {
        Vec x = load_up_to(x_[token] + d, dim - d) * scale_ - (centre ? load(centre + d) : Vec{});
        store(to[t] + d, mask_[token] ? x : Vec{});
      }
    }
  }

  float divisor(Index block) const { return std::max<Index>(counts[block], 1); }

  const Scratch of_blocks, overall;
  std::vector<Index> counts;

 private:
  Head head_;
  Matrix x_;
  const bool* mask_;
  float scale_;
};

// Turns `shares`, which has room for the span, into the softmax of query . key over the real ones
// of `keys`. Returns the log-sum-exp, or -infinity if there are none.
inline float softmax_of_block(const Head& head, Span span, Matrix keys, const float* query,
                              float* shares) {
  float top = kEmpty;
  std::fill_n(shares, padded(span.count), -kInfinity);
  for (Index s = 0; s < span.count; ++s) {
    if (head.key_mask[span.first + s])
      top = std::max(top, shares[s] = dot(keys[s], query, head.dim));
  }
  Vec sums{};
  for (Index s = 0; s < span.count; s += kLanes) {
    Vec weight = exp(load(shares + s) - top);
    store(shares + s, weight), sums += weight;
  }
  float total = sum_lanes(sums);
  for (Index s = 0; s < span.count; s += kLanes) store(shares + s, load(shares + s) / total);
  return __builtin_logf(total) + top;
}

}  // namespace bigbird
