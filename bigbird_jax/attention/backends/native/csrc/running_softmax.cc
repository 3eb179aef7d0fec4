#include "running_softmax.h"

namespace bigbird {
namespace {

// Adds a weight to the one at `kept`. Returns the factors that gave both the same units.
std::pair<Vec, Vec> merge(Weights kept, Index count, Vec total, Vec top) {
  Vec old_top = load_up_to(kept.top, count), new_top = max(old_top, top);
  Vec old_factor = exp(old_top - new_top), new_factor = exp(top - new_top);
  store_up_to(kept.total, count, load_up_to(kept.total, count) * old_factor + total * new_factor);
  store_up_to(kept.top, count, new_top);
  return {old_factor, new_factor};
}

}  // namespace

RunningSoftmax::RunningSoftmax(const Head& head, Span queries, Matrix output)
    : head_(head),
      queries_(head, queries),
      keys_(head),
      output_(output),
      tile_(kTile, kTile),
      sums_(head.dim, kTile) {
  sums_.fill(0);
  Weights{total_, top_}.clear(kTile);
  Span after = tile_after(head, queries);
  upcoming_.later.add(output, queries.count, head.dim);
  upcoming_.later.add(head.q.from(after.first), after.count, head.dim);
}

void RunningSoftmax::attend(Columns columns, Weights cells) {
  // A short row has few products to hide the same fetches in.
  if (columns.slots < 4) upcoming_.steps_per_row = 5;
  for_each_key_tile(head_, queries_.span, columns, [&](Index slot, Span keys, Span next) {
    add(keys, next, cells.from(slot * head_.block_size));
  });
}

void RunningSoftmax::add(Span keys, Span next, Weights cell) {
  Index count = queries_.span.count, dim = head_.dim;
  keys_.point_at(keys);
  upcoming_.soon.add(keys_.v, keys.count, dim);
  upcoming_.soon.add(head_.k.from(next.first), next.count, dim);
  compute_logits(head_, queries_, keys_, tile_, &upcoming_);
  alignas(Vec) float old_weight[kTile], new_weight[kTile];
  for (Index t = 0; t < count; t += kLanes) {
    Vec top = largest(t, keys.count), total = exponentiate(t, keys.count, top);
    auto [old_factor, new_factor] = merge({total_ + t, top_ + t}, kLanes, total, top);
    store(old_weight + t, old_factor), store(new_weight + t, new_factor);
    if (cell.total) merge(cell.from(t), count - t, total, top);
  }
  multiply_blend(transposed(keys_.v), tile_, sums_, {dim, keys.count, count}, old_weight,
                 new_weight, &upcoming_);
}

Vec RunningSoftmax::largest(Index t, Index keys) const {
  // Four maxima at once, since each must wait for the one before it.
  Vec a = splat(kEmpty), b = a, c = a, d = a;
  Index s = 0;
  for (; s + 4 <= keys; s += 4) {
    a = max(load(tile_[s] + t), a), b = max(load(tile_[s + 1] + t), b);
    c = max(load(tile_[s + 2] + t), c), d = max(load(tile_[s + 3] + t), d);
  }
  for (; s < keys; ++s) a = max(load(tile_[s] + t), a);
  return max(max(a, b), max(c, d));
}

// Turns the logits into weights, and returns their sum.
Vec RunningSoftmax::exponentiate(Index t, Index keys, Vec top) const {
  Matrix tile = tile_;
  Vec total{};
#pragma GCC unroll 4
  for (Index s = 0; s < keys; ++s) {
    Vec weight = exp(load(tile[s] + t) - top);
    store(tile[s] + t, weight);
    total += weight;
  }
  return total;
}

// Takes away the masked queries' weight, and returns the sums as [queries, dim].
Matrix RunningSoftmax::finish() {
  Span span = queries_.span;
  for (Index t = 0; t < span.count; ++t) {
    if (!head_.query_mask[span.first + t]) total_[t] = 0, top_[t] = kEmpty;
  }
  transpose(sums_, head_.dim, span.count, queries_.rows);
  return queries_.rows;
}

void RunningSoftmax::write_means(Weights weights) {
  Matrix sums = finish();
  Index count = queries_.span.count;
  float inverses[kTile];
  for (Index t = 0; t < count; ++t) inverses[t] = total_[t] == 0 ? 0 : 1 / total_[t];
  store_rows(sums, inverses, count, head_.dim, output_);
  std::copy_n(total_, count, weights.total);
  std::copy_n(top_, count, weights.top);
}

void RunningSoftmax::merge_sums(Weights weights) {
  const Matrix sums = finish(), output = output_;
  const Index count = queries_.span.count, dim = head_.dim;
  for (Index first = 0; first < count; first += kLanes) {
    Vec kept = load_up_to(weights.total + first, count - first), total = load(total_ + first);
    auto [old_factor, new_factor] =
        merge(weights.from(first), count - first, total, load(top_ + first));
    for (Index lane = 0, t = first; lane < kLanes && t < count; ++lane, ++t) {
      for (Index d = 0; d < dim; d += kLanes) {
        // Where a weight is 0, its sums may be anything.
        Vec before =
            kept[lane] == 0 ? Vec{} : load_up_to(output[t] + d, dim - d) * old_factor[lane];
        Vec added = total[lane] == 0 ? Vec{} : load(sums[t] + d) * new_factor[lane];
        store_up_to(output[t] + d, dim - d, before + added);
      }
    }
  }
}

}  // namespace bigbird
