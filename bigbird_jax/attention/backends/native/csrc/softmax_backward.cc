// The gradients of softmax attention, from the forward pass's output and weights (Dao et al. 2022,
// algorithm 4).
//
// A key's gradient is a sum over the rows that read it, so tasks cannot simply share out the rows.
// With few threads, a task is a whole key head, and each tile costs 5 products. With many, some
// tasks take a row and others a column, which costs 7. Both ways add the same terms in the same
// order, so they give the same bits.
#include <memory>

#include "kernels.h"
#include "softmax.h"

namespace bigbird {
namespace {

enum Input { kOutput = BlockList::kInputs, kTotal, kTop, kOutputGradient, kLogWeightGradient };

// Where a tile of keys collects its gradients, or null if this task leaves them to another.
struct KeyGradients {
  Matrix k, v;
};

// One tile of queries, with what the forward pass kept of it.
class QueryTile {
 public:
  QueryTile(const Problem& problem, const Head& head, Index number, Span span)
      : head_(head),
        queries_(head, span),
        keys_(head),
        gradient_(kTile, head.dim),
        gradient_lanes_(padded(head.dim), kTile),
        weights_(kTile, kTile),
        d_logits_(kTile, kTile),
        d_queries_(head.dim, kTile) {
    std::fill_n(top_, kTile, kInfinity), std::fill_n(expected_, kTile, 0.f);
    for (Index t = 0; t < span.count; ++t) read_query(problem, number, t);
    transpose(gradient_, span.count, head.dim, gradient_lanes_);
    d_queries_.fill(0);
  }

  void fetch_later(Matrix matrix, Span span) {
    upcoming_.later.add(matrix.from(span.first), span.count, head_.dim);
  }

  // The gradient of the logits against these keys, which the two methods below pass on.
  // `sums` is where their own gradients will go.
  void visit(Span keys, Span next, KeyGradients sums) {
    Index count = queries_.span.count, dim = head_.dim;
    keys_.point_at(keys);
    upcoming_.soon.add(keys_.v, keys.count, dim);
    if (sums.k.data)
      for (Matrix x : {sums.v, sums.k}) upcoming_.soon.add(x, keys.count, dim);
    compute_logits(head_, queries_, keys_, weights_, &upcoming_);
    multiply(plain(keys_.v), gradient_lanes_, d_logits_, {keys.count, dim, count}, &upcoming_);
    upcoming_.soon.add(head_.k.from(next.first), next.count, dim);
    Matrix weights = weights_, d_logits = d_logits_;
    for (Index t = 0; t < count; t += kLanes) {
      Vec top = load(top_ + t), expected = load(expected_ + t);
#pragma GCC unroll 4
      for (Index s = 0; s < keys.count; ++s) {
        Vec weight = exp(load(weights[s] + t) - top);
        store(weights[s] + t, weight);
        store(d_logits[s] + t, weight * (load(d_logits[s] + t) - expected));
      }
    }
  }

  void add_to_keys(KeyGradients to) {
    Sizes sizes{keys_.span.count, queries_.span.count, head_.dim};
    multiply_add(plain(weights_), gradient_, to.v, sizes, &upcoming_);
    multiply_add(plain(d_logits_), queries_.rows, to.k, sizes, &upcoming_);
  }

  void add_to_queries(float* d_bias) {
    Sizes sizes{head_.dim, keys_.span.count, queries_.span.count};
    multiply_add(transposed(keys_.k), d_logits_, d_queries_, sizes, &upcoming_);
    if (d_bias) add_to_bias(d_logits_, head_.bias, queries_.span, keys_.span, d_bias);
  }

  void write_queries(Matrix d_q) const {
    float scales[kTile];
    std::fill_n(scales, kTile, head_.scale);
    transpose(d_queries_, head_.dim, queries_.span.count, gradient_);
    store_rows(gradient_, scales, queries_.span.count, head_.dim, d_q);
  }

 private:
  // The gradients are divided by the query's total weight here, so that the weights need not be.
  void read_query(const Problem& problem, Index number, Index t) {
    Index token = queries_.span.first + t, dim = head_.dim;
    Index at = number * problem.rows * problem.block_size + token;
    float total = problem.input(kTotal).as<float>()[at];
    if (total == 0 || !head_.query_mask[token]) return zero_rows(gradient_.from(t), 1, padded(dim));
    const float* output = problem.like_q(problem.input(kOutput).as<float>(), number)[token];
    const float* given = problem.like_q(problem.input(kOutputGradient).as<float>(), number)[token];
    const float* d_log_weight = problem.input(kLogWeightGradient).as<float>();
    float inverse = 1 / total;
    Vec dot{};
    for (Index d = 0; d < dim; d += kLanes) {
      Vec gradient = load_up_to(given + d, dim - d) * inverse;
      store(gradient_[t] + d, gradient);
      dot += gradient * load_up_to(output + d, dim - d);
    }
    expected_[t] = sum_lanes(dot) - (d_log_weight ? d_log_weight[at] * inverse : 0);
    top_[t] = problem.input(kTop).as<float>()[at];
  }

  const Head& head_;
  Queries queries_;
  Keys keys_;
  Upcoming upcoming_;
  Scratch gradient_, gradient_lanes_;  // The output's, as [queries, dim] and transposed.
  Scratch weights_, d_logits_;         // [keys, queries]
  Scratch d_queries_;                  // [dim, queries]
  // `expected_` is the mean of gradient . value under the query's weights.
  alignas(Vec) float top_[kTile], expected_[kTile];
};

class Backward {
 public:
  explicit Backward(const Call& call)
      : problem_(call),
        list_(problem_),
        d_q_(call.outputs[0].as<float>()),
        d_k_(call.outputs[1].as<float>()),
        d_v_(call.outputs[2].as<float>()),
        size_(problem_.block_size),
        tiles_(ceil_div(size_, kTile)),
        group_(problem_.heads / problem_.key_heads),
        d_bias_(problem_, problem_.rows * tiles_, call.outputs[3].as<float>()),
        readers_(problem_.batch * problem_.heads) {}

  static Plan plan(const std::shared_ptr<Backward>& self, Index threads) {
    const Problem& p = self->problem_;
    Index heads = p.batch * p.heads, key_heads = p.batch * p.key_heads;
    Phase add_up_bias{p.bias_size ? p.heads : 0, [self](Index h) { self->d_bias_.add_up(h); }};
    if (utilisation(key_heads, threads) >= 5.0 / 7) {
      return {{key_heads, [self](Index i) { self->whole_key_head(i); }}, add_up_bias};
    }
    Index row_tiles = p.rows * self->tiles_, column_tiles = p.columns * self->tiles_;
    Index column_tasks = key_heads * column_tiles;
    auto find_readers = [self](Index n) { self->readers_[n] = self->list_.readers(n, true); };
    auto row_or_column = [=](Index i) {
      if (i < column_tasks) return self->column_tile(i / column_tiles, i % column_tiles);
      self->row_tile((i - column_tasks) / row_tiles, (i - column_tasks) % row_tiles, {});
    };
    return {{self->list_.dense() ? 0 : heads, find_readers},
            {column_tasks + heads * row_tiles, row_or_column},
            add_up_bias};
  }

 private:
  // The places of the i-th tile of a sequence, whether or not they hold real tokens.
  Span places(Index i) const {
    Index offset = i % tiles_ * kTile;
    return {i / tiles_ * size_ + offset, std::min(kTile, size_ - offset)};
  }

  void whole_key_head(Index key_head) {
    Scratch d_k(problem_.keys, problem_.dim), d_v(problem_.keys, problem_.dim);
    d_k.fill(0), d_v.fill(0);
    for (Index number = key_head * group_; number < (key_head + 1) * group_; ++number) {
      for (Index i = 0; i < problem_.rows * tiles_; ++i) row_tile(number, i, {d_k, d_v});
    }
    Index number = key_head * group_;
    write_keys(number, {0, problem_.keys}, problem_.head(number).keys, {d_k, d_v});
  }

  // The gradients of the i-th tile of queries and of its bias, and perhaps its part of the keys'.
  void row_tile(Index number, Index i, KeyGradients all_keys) {
    Head head = problem_.head(number);
    Span queries = tile_of(head.query_block(i / tiles_), i % tiles_), room = places(i);
    problem_.zero_like_q(d_q_, number, {room.first + queries.count, room.count - queries.count});
    if (!queries.count) return;
    QueryTile tile(problem_, head, number, queries);
    tile.fetch_later(problem_.like_q(d_q_, number), queries);
    tile.fetch_later(head.q, tile_after(head, queries));
    for (Input input : {kOutput, kOutputGradient}) {
      Matrix rows = problem_.like_q(problem_.input(input).as<float>(), number);
      tile.fetch_later(rows, tile_after(head, queries));
    }
    Columns columns = list_.columns(number, i / tiles_);
    for_each_key_tile(head, queries, columns, [&](Index, Span keys, Span next) {
      KeyGradients sums{};
      if (all_keys.k.data) sums = {all_keys.k.from(keys.first), all_keys.v.from(keys.first)};
      tile.visit(keys, next, sums);
      if (sums.k.data) tile.add_to_keys(sums);
      tile.add_to_queries(d_bias_.part(number, i));
    });
    tile.write_queries(problem_.like_q(d_q_, number).from(queries.first));
  }

  // The gradients of the j-th tile of keys and values.
  void column_tile(Index key_head, Index j) {
    Scratch d_k(kTile, problem_.dim), d_v(kTile, problem_.dim);
    d_k.fill(0), d_v.fill(0);
    Index first = key_head * group_;
    Span keys = tile_of(problem_.head(first).key_block(j / tiles_), j % tiles_);
    for (Index number = first; keys.count && number < first + group_; ++number) {
      if (list_.dense()) {
        for (Index row = 0; row < problem_.rows; ++row) add_row(number, row, 1, keys, {d_k, d_v});
        continue;
      }
      const std::vector<int32_t>& rows = readers_[number][j / tiles_];
      for (auto row = rows.begin(); row != rows.end();) {
        auto next = std::upper_bound(row, rows.end(), *row);
        add_row(number, *row, next - row, keys, {d_k, d_v});
        row = next;
      }
    }
    write_keys(first, places(j), keys.count, {d_k, d_v});
  }

  // Adds what a row that lists these keys `times` times gives to their gradients.
  void add_row(Index number, Index row, Index times, Span keys, KeyGradients to) const {
    Head head = problem_.head(number);
    for (Index i = 0; i < tiles_; ++i) {
      Span queries = tile_of(head.query_block(row), i);
      if (is_hidden(head, queries, keys)) continue;
      QueryTile tile(problem_, head, number, queries);
      tile.visit(keys, {}, {});
      for (Index time = 0; time < times; ++time) tile.add_to_keys(to);
    }
  }

  // The first `count` of the places get these gradients, and the others 0.
  void write_keys(Index number, Span places, Index count, KeyGradients from) const {
    for (auto [sums, array] : {std::pair(from.k, d_k_), std::pair(from.v, d_v_)}) {
      Matrix to = problem_.like_k(array, number);
      if (count) store_rows(sums, nullptr, count, problem_.dim, to.from(places.first));
      problem_.zero_like_k(array, number, {places.first + count, places.count - count});
    }
  }

  Problem problem_;
  BlockList list_;
  float *d_q_, *d_k_, *d_v_;
  Index size_, tiles_, group_;  // A block's tokens and tiles, and the heads that share keys.
  BiasGradient d_bias_;
  std::vector<std::vector<std::vector<int32_t>>> readers_;  // [head][column]
};

}  // namespace

Plan softmax_backward(const Call& call) {
  return Backward::plan(std::make_shared<Backward>(call), call.threads);
}

}  // namespace bigbird
