// Pieces of AFT (Zhai et al. 2021, equation 2), which its forward and backward passes share:
//
//     y_t = sigmoid(q_t) sum_s exp(k_s + w_ts) v_s / sum_s exp(k_s + w_ts),  for each channel.
//
// Channels lie along the vector lanes. A *near* block needs a product of exp(w) with exp(k). For a
// *far* block w is one constant, so only the block's sums are needed. `Scaling` in
// mixers/aft_blocks.py explains what keeps every factor within float32.
#pragma once

#include "problem.h"

namespace bigbird {

inline Vec sigmoid(Vec x) { return 1.f / (1.f + exp(-max(splat(-87.f), x))); }

// For each channel, two sums in units of exp(top).
struct Sums {
  Vec top = splat(kEmpty), numerator{}, denominator{};

  // In units of exp(new_top). The factor is applied in halves, since it alone may underflow.
  Sums in_units_of(Vec new_top) const {
    Vec half = exp((top - new_top) * .5f);
    return {new_top, numerator * half * half, denominator * half * half};
  }

  void add(const Sums& other, float weight = 1) {
    Vec new_top = max(top, other.top);
    Sums a = in_units_of(new_top);
    Sums b =
        Sums{other.top, other.numerator * weight, other.denominator * weight}.in_units_of(new_top);
    *this = {new_top, a.numerator + b.numerator, a.denominator + b.denominator};
  }
};

// All of a head's channels, a vector at a time.
using ChannelSums = std::vector<Sums>;

inline ChannelSums no_sums(Index dim) { return ChannelSums(ceil_div(dim, kLanes)); }

inline void add(ChannelSums& to, const ChannelSums& other, float weight = 1) {
  for (size_t i = 0; i < to.size(); ++i) to[i].add(other[i], weight);
}

// The sum of exp(k) over a block's real keys, and if asked for that of exp(k) v.
ChannelSums block_sums(const Head& head, Span keys, bool with_values);

// Totals of the first n blocks and of those from n on, so that a row that sees all costs no more
// than any other.
struct RunningSums {
  RunningSums() = default;
  RunningSums(const std::vector<ChannelSums>& blocks, Index dim);

  const ChannelSums& before(Index n) const { return before_[clamped(n)]; }
  const ChannelSums& from(Index n) const { return from_[clamped(n)]; }

 private:
  Index clamped(Index n) const { return std::clamp<Index>(n, 0, before_.size() - 1); }

  std::vector<ChannelSums> before_, from_;
};

// One head's exp(w), which Python has clipped.
class Positions {
 public:
  explicit Positions(const Head& head);

  bool is_near(Index row, Index column) const { return std::abs(row - column) <= near; }

  // w and exp(w) of far blocks: on side 0 the keys are earlier, and on side 1 later.
  float far_bias(int side) const { return bias_.table[side * 2 * bias_.reach]; }
  float far_weight(int side) const { return far_weights_[side]; }

  // Fills `line`, which has room for two blocks, so that it holds queries x keys of scaled exp(w).
  Factor between(Span queries, Span keys, float* line) const;

  Index near;   // How many blocks on each side are near.
  float boost;  // Added to k - top before it is exponentiated.
  float unit;   // Turns a product of the two scaled factors back into units of exp(top).

 private:
  RelativeBias bias_;
  float far_weights_[2];
  std::vector<float> scaled_;
};

// Row s of `to` gets exp(k_s - top + boost), or 0 for a masked key. If `to` is twice as wide as the
// head, its second half gets that times v_s.
void exponentiate_keys(const Head& head, Span keys, const float* top, float boost, Matrix to);

}  // namespace bigbird
