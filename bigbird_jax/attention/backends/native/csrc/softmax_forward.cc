// Softmax attention over listed blocks, one tile at a time (Dao et al. 2022, algorithm 1).
#include "kernels.h"
#include "softmax.h"

namespace bigbird {
namespace {

// The running softmax of one tile of queries.
class RunningSoftmax {
 public:
  RunningSoftmax(const Head& head, Span queries, Matrix output)
      : head_(head), queries_(head, queries), keys_(head), output_(output), tile_(kTile, kTile), sums_(head.dim, kTile) {
    sums_.fill(0);
    Weights{total_, top_}.clear(kTile);
    Span after = tile_after(head, queries);
    upcoming_.later.add(output, queries.count, head.dim);
    upcoming_.later.add(head.q.from(after.first), after.count, head.dim);
  }

  // Takes in a tile of keys. Its own weight is also added to `cell`, if that is not null.
  void add(Span keys, Span next, Weights cell) {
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

  // Writes the weighted means of the values, and the weights. Masked queries get nothing.
  void finish(Weights weights) {
    Span span = queries_.span;
    float inverses[kTile];
    for (Index t = 0; t < span.count; ++t) {
      if (!head_.query_mask[span.first + t]) total_[t] = 0, top_[t] = kEmpty;
      inverses[t] = total_[t] == 0 ? 0 : 1 / total_[t];
    }
    transpose(sums_, head_.dim, span.count, queries_.rows);
    store_rows(queries_.rows, inverses, span.count, head_.dim, output_);
    std::copy_n(total_, span.count, weights.total);
    std::copy_n(top_, span.count, weights.top);
  }

 private:
  Vec largest(Index t, Index keys) const {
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
  Vec exponentiate(Index t, Index keys, Vec top) const {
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

  // Adds a weight to the one kept at `kept`. Returns the factors that gave both the same units.
  static std::pair<Vec, Vec> merge(Weights kept, Index count, Vec total, Vec top) {
    Vec old_top = load_up_to(kept.top, count), new_top = max(old_top, top);
    Vec old_factor = exp(old_top - new_top), new_factor = exp(top - new_top);
    store_up_to(kept.total, count, load_up_to(kept.total, count) * old_factor + total * new_factor);
    store_up_to(kept.top, count, new_top);
    return {old_factor, new_factor};
  }

  const Head& head_;
  Queries queries_;
  Keys keys_;
  Matrix output_;
  Upcoming upcoming_;
  Scratch tile_, sums_;  // [keys, queries] and [dim, queries]
  alignas(Vec) float total_[kTile], top_[kTile];
};

}  // namespace

void attend_tile(const Head& head, Span queries, Columns columns, Matrix output, Weights weights,
                 Weights cells) {
  if (!queries.count) return;
  RunningSoftmax softmax(head, queries, output);
  for_each_key_tile(head, queries, columns, [&](Index slot, Span keys, Span next) {
    softmax.add(keys, next, cells.from(slot * head.block_size));
  });
  softmax.finish(weights);
}

Plan softmax_forward(const Call& call) {
  Problem problem(call);
  BlockList list(problem);
  float* output = call.outputs[0].as<float>();
  Weights weights{call.outputs[1].as<float>(), call.outputs[2].as<float>()};
  Index size = problem.block_size, tiles = ceil_div(size, kTile);
  auto run = [=](Index task) {
    Index number = task / tiles / problem.rows, row = task / tiles % problem.rows;
    Index offset = task % tiles * kTile, room = std::min(kTile, size - offset);
    Head head = problem.head(number);
    Span queries = tile_of(head.query_block(row), task % tiles);
    Weights own = weights.from(task / tiles * size + offset);
    own.clear(room);
    problem.zero_like_q(output, number, {row * size + offset + queries.count, room - queries.count});
    attend_tile(head, queries, list.columns(number, row),
                problem.like_q(output, number).from(queries.first), own, {});
  };
  return {{problem.batch * problem.heads * problem.rows * tiles, run}};
}

Plan softmax_observe(const Call& call) {
  Problem problem(call);
  Head head = problem.head(*problem.input(0).as<int32_t>());
  const int32_t *rows = problem.input(1).as<int32_t>(), *listed = problem.input(2).as<int32_t>();
  Matrix output{call.outputs[0].as<float>(), head.dim};
  Weights weights{call.outputs[1].as<float>(), call.outputs[2].as<float>()};
  Weights cells{call.outputs[3].as<float>(), call.outputs[4].as<float>()};
  Index size = head.block_size, tiles = ceil_div(size, kTile), slots = problem.input(2).shape[1];
  auto run = [=](Index task) {
    Index i = task / tiles, offset = task % tiles * kTile, room = std::min(kTile, size - offset);
    Span queries = tile_of(head.query_block(rows[i]), task % tiles);
    Index first = i * size + offset;
    Weights own_cells = cells.from(i * slots * size + offset);
    weights.from(first).clear(room);
    for (Index slot = 0; slot < slots; ++slot) own_cells.from(slot * size).clear(room);
    zero_rows(output.from(first + queries.count), room - queries.count, head.dim);
    attend_tile(head, queries, {listed + i * slots, slots}, output.from(first), weights.from(first),
                own_cells);
  };
  return {{problem.input(1).size() * tiles, run}};
}

}  // namespace bigbird
