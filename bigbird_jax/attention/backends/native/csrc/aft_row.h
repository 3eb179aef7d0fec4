// One row of AFT: its two sums, from its near blocks' products and its far blocks' sums.
#pragma once

#include "aft.h"

namespace bigbird {

class AftRow {
 public:
  AftRow(const Head& head, const Positions& positions, Index row, bool with_values)
      : queries(head.query_block(row)),
        top(1, head.dim),
        head_(head),
        positions_(positions),
        row_(row),
        width_(padded(head.dim)),
        far_(no_sums(head.dim)),
        near_(head.block_size, with_values ? 2 * width_ : width_) {
    top.fill(kEmpty);
  }

  // Notes a listed block, given its sums.
  void list(Index column, const ChannelSums& sums) {
    if (!positions_.is_near(row_, column)) return add_far(sums, column > row_);
    near_columns_.push_back(column);
    raise_top(sums);
  }

  void add_far(const ChannelSums& sums, int side) { add(far_, sums, positions_.far_weight(side)); }

  // Does the products. Call it once all the blocks are listed.
  void sum_up() {
    raise_top(far_);
    for (Index d = 0; d < width_; d += kLanes) {
      far_[d / kLanes] = far_[d / kLanes].in_units_of(load(top.data + d));
    }
    Scratch line(1, 2 * head_.block_size), keys(head_.block_size, near_.stride);
    near_.fill(0);
    // What the caller will read next, and what the next row will.
    Upcoming upcoming;
    Span next = head_.block(row_ + positions_.near + 1, head_.keys);
    upcoming.soon.add(head_.k.from(next.first), next.count, head_.dim);
    if (near_.stride > width_) {
      upcoming.soon.add(head_.v.from(next.first), next.count, head_.dim);
      upcoming.soon.add(head_.q.from(queries.first), queries.count, head_.dim);
    }
    for (Index column : near_columns_) {
      Span span = head_.key_block(column);
      exponentiate_keys(head_, span, top.data, positions_.boost, keys);
      multiply_add(positions_.between(queries, span, line.data), keys, near_,
                   {queries.count, span.count, near_.stride}, &upcoming);
    }
  }

  // Query t's sums for the channels from d on, in units of exp(top).
  Vec denominator(Index t, Index d) const {
    return load(near_[t] + d) * positions_.unit + far_[d / kLanes].denominator;
  }
  Sums sums(Index t, Index d) const {
    const Sums& far = far_[d / kLanes];
    return {far.top, load(near_[t] + width_ + d) * positions_.unit + far.numerator,
            denominator(t, d)};
  }

  bool is_real(Index t) const { return t < queries.count && head_.query_mask[queries.first + t]; }

  const Span queries;
  const Scratch top;

 private:
  void raise_top(const ChannelSums& sums) {
    for (Index d = 0; d < width_; d += kLanes) {
      store(top.data + d, max(sums[d / kLanes].top, load(top.data + d)));
    }
  }

  const Head& head_;
  const Positions& positions_;
  Index row_, width_;
  ChannelSums far_;
  std::vector<Index> near_columns_;
  Scratch near_;  // [queries, the denominator and perhaps the numerator], scaled.
};

}  // namespace bigbird
