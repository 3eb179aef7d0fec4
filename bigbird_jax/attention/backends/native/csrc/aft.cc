#include "aft.h"

#include <cmath>

namespace bigbird {

ChannelSums block_sums(const Head& head, Span keys, bool with_values) {
  ChannelSums all = no_sums(head.dim);
  for (Index s = keys.first; s < keys.end(); ++s) {
    fetch_ahead(head.k, s, head.keys, head.dim);
    if (with_values) fetch(head.v[s], head.dim);
    for (Index d = 0; head.key_mask[s] && d < head.dim; d += kLanes) {
      Vec& top = all[d / kLanes].top;
      top = max(load_up_to(head.k[s] + d, head.dim - d), top);
    }
  }
  for (Index s = keys.first; s < keys.end(); ++s) {
    for (Index d = 0; head.key_mask[s] && d < head.dim; d += kLanes) {
      Sums& sums = all[d / kLanes];
      Vec weight = exp(load_up_to(head.k[s] + d, head.dim - d) - sums.top);
      if (with_values) sums.numerator += weight * load_up_to(head.v[s] + d, head.dim - d);
      sums.denominator += weight;
    }
  }
  return all;
}

RunningSums::RunningSums(const std::vector<ChannelSums>& blocks, Index dim)
    : before_(blocks.size() + 1, no_sums(dim)), from_(before_) {
  for (size_t i = 0, j = blocks.size(); i < blocks.size(); ++i, --j) {
    add(before_[i + 1] = before_[i], blocks[i]);
    add(from_[j - 1] = from_[j], blocks[j - 1]);
  }
}

Positions::Positions(const Head& head) : bias_(head.bias), scaled_(2 * bias_.reach + 1) {
  // A bias of one entry is constant everywhere, so that not even a row's own block is near.
  near = bias_.reach ? ceil_div(bias_.reach - 1, head.block_size) : -1;
  auto [low, high] = std::minmax_element(bias_.table, bias_.table + scaled_.size());
  boost = (*high - *low) / 3;
  unit = std::exp(*high - 2 * boost);
  for (size_t i = 0; i < scaled_.size(); ++i) scaled_[i] = std::exp(bias_.table[i] - *high + boost);
  for (int side : {0, 1}) far_weights_[side] = std::exp(far_bias(side));
}

Factor Positions::between(Span queries, Span keys, float* line) const {
  Index last_query = queries.count - 1;
  for (Index i = 0; i < last_query + keys.count; ++i) {
    line[i] = scaled_[bias_.entry(keys.first - queries.first - last_query + i)];
  }
  return {line + last_query, -1, 1};
}

void exponentiate_keys(const Head& head, Span keys, const float* top, float boost, Matrix to) {
  const Index dim = head.dim, width = padded(dim);
  const Matrix k = head.k.from(keys.first), v = head.v.from(keys.first);
  for (Index s = 0; s < keys.count; ++s) {
    fetch_ahead(k, s, head.keys - keys.first, dim);
    if (to.stride > width) fetch_ahead(v, s, head.keys - keys.first, dim);
    if (!head.key_mask[keys.first + s]) {
      zero_rows(to.from(s), 1, to.stride);
      continue;
    }
    for (Index d = 0; d < dim; d += kLanes) {
      Vec weight = exp(load_up_to(k[s] + d, dim - d) - load(top + d) + boost);
      store(to[s] + d, weight);
      if (to.stride > width) store(to[s] + width + d, weight * load_up_to(v[s] + d, dim - d));
    }
  }
}

}  // namespace bigbird
