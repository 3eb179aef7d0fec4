// The gradients of AFT. Each query passes back two numbers a channel: the gradients of its
// numerator and of its denominator. A key collects them as a query collects keys: from near rows by
// a product with exp(w), and from far rows through their sums.
#include <memory>

#include "aft.h"
#include "kernels.h"

namespace bigbird {
namespace {

enum Input { kOutput = BlockList::kInputs, kTotal, kTop, kOutputGradient, kLogWeightGradient };

// The most keys whose bias gradient is held at once.
constexpr Index kKeysAtOnce = 64;

class Backward {
 public:
  explicit Backward(const Call& call)
      : problem_(call),
        list_(problem_),
        d_q_(call.outputs[0].as<float>()),
        d_k_(call.outputs[1].as<float>()),
        d_v_(call.outputs[2].as<float>()),
        size_(problem_.block_size),
        dim_(problem_.dim),
        width_(padded(dim_)),
        group_(problem_.heads / problem_.key_heads),
        d_bias_(problem_, problem_.columns, call.outputs[3].as<float>()),
        rows_(problem_.batch * problem_.heads, std::vector<ChannelSums>(problem_.rows)),
        seeing_all_(rows_.size()),
        readers_(rows_.size()) {
    for (Index h = 0; h < problem_.heads; ++h) positions_.emplace_back(problem_.head(h));
  }

  static Plan plan(const std::shared_ptr<Backward>& self) {
    const Problem& p = self->problem_;
    Index heads = p.batch * p.heads, n = p.rows;
    return {{heads * n, [=](Index i) { self->row(i / n, i % n); }},
            {heads, [=](Index i) { self->index_rows(i); }},
            {p.batch * p.key_heads * n, [=](Index i) { self->column(i / n, i % n); }},
            {p.bias_size ? p.heads : 0, [=](Index h) { self->d_bias_.add_up(h); }}};
  }

 private:
  // The gradients that a block of keys has collected.
  struct Column {
    Index number;
    Span keys;
    Matrix d_k, d_v;

    void add(Index s, Index d, Vec to_k, Vec to_v) const {
      store(d_k[s] + d, load(d_k[s] + d) + to_k), store(d_v[s] + d, load(d_v[s] + d) + to_v);
    }
  };

  // Row t of `to` gets `unit` times the gradients of query t's denominator and numerator. If `d_q`
  // is not null, it gets the gradient of the gate's input.
  void query_gradients(const Head& head, Index number, Span queries, float unit, Matrix to,
                       Matrix d_q) const {
    const Index dim = dim_, width = width_;
    const Index at = (number * problem_.rows * size_ + queries.first) * dim;
    const float* total = problem_.input(kTotal).as<float>() + at;
    const float* d_log_weight = problem_.input(kLogWeightGradient).as<float>();
    Matrix output = problem_.like_q(problem_.input(kOutput).as<float>(), number);
    Matrix given = problem_.like_q(problem_.input(kOutputGradient).as<float>(), number);
    for (Index t = 0, token = queries.first; t < queries.count; ++t, ++token) {
      for (Matrix x : {head.q, output, given}) fetch_ahead(x, token, head.queries, dim);
      for (Index d = 0; d < dim; d += kLanes) {
        Vec weight = load_up_to(total + t * dim + d, dim - d), inverse = unit / weight;
        Vec gate = sigmoid(load_up_to(head.q[token] + d, dim - d));
        Vec gradient = load_up_to(given[token] + d, dim - d);
        Vec along = gradient * load_up_to(output[token] + d, dim - d);
        Vec extra = d_log_weight ? load_up_to(d_log_weight + at + t * dim + d, dim - d) : Vec{};
        store(to[t] + d, weight == 0 ? Vec{} : (extra - along) * inverse);
        store(to[t] + width + d, weight == 0 ? Vec{} : gradient * gate * inverse);
        if (d_q.data) store_up_to(d_q[t] + d, dim - d, weight == 0 ? Vec{} : along * (1.f - gate));
      }
    }
  }

  // The tops of a row's queries, which all share one unless they are causal.
  Matrix tops(const Head& head, Index number, Index i) const {
    Index at = (number * problem_.rows + i) * (head.causal ? size_ : 1) * dim_;
    return {problem_.input(kTop).as<float>() + at, head.causal ? dim_ : 0};
  }

  // Earlier blocks take a causal row's gradients in one unit: that of its first query's top.
  void to_first_querys_units(const Head& head, Matrix tops, Index count, Matrix gradients) const {
    for (Index t = 1; head.causal && t < count; ++t) {
      for (Index d = 0; d < dim_; d += kLanes) {
        Vec half =
            exp((load_up_to(tops[0] + d, dim_ - d) - load_up_to(tops[t] + d, dim_ - d)) * .5f);
        for (float* x : {gradients[t] + d, gradients[t] + width_ + d})
          store(x, load(x) * half * half);
      }
    }
  }

  // The queries' own gradients, and the sums that the row passes to its far blocks.
  void row(Index number, Index i) {
    Head head = problem_.head(number);
    Span queries = head.query_block(i);
    problem_.zero_like_q(d_q_, number, {i * size_ + queries.count, size_ - queries.count});
    Scratch gradients(size_, 2 * width_);
    query_gradients(head, number, queries, 1, gradients,
                    problem_.like_q(d_q_, number).from(queries.first));
    to_first_querys_units(head, tops(head, number, i), queries.count, gradients);
    ChannelSums& all = rows_[number][i] = no_sums(dim_);
    for (Index d = 0; queries.count && d < dim_; d += kLanes) {
      Sums sums;
      for (Index t = 0; t < queries.count; ++t) {
        sums.denominator += load(gradients[t] + d);
        sums.numerator += load(gradients[t] + width_ + d);
      }
      // The gradient of a sum in units of exp(top) is in units of exp(-top).
      Vec top = load_up_to(tops(head, number, i).data + d, dim_ - d);
      sums.top = top == kEmpty ? top : -top;
      all[d / kLanes] = sums;
    }
  }

  void index_rows(Index number) {
    std::vector<ChannelSums> global = rows_[number];
    for (Index i = 0; i < problem_.rows; ++i) {
      if (!list_.sees_all(number, i)) global[i] = no_sums(dim_);
    }
    seeing_all_[number] = {global, dim_};
    readers_[number] = list_.readers(number, false);
  }

  void column(Index key_head, Index j) {
    Index first = key_head * group_;
    Span keys = problem_.head(first).key_block(j);
    Scratch d_k(size_, dim_), d_v(size_, dim_);
    d_k.fill(0), d_v.fill(0);
    for (Index number = first; keys.count && number < first + group_; ++number) {
      collect(number, {j, keys, d_k, d_v});
    }
    for (auto [sums, array] : {std::pair<Matrix, float*>(d_k, d_k_), {d_v, d_v_}}) {
      store_rows(sums, nullptr, keys.count, dim_, problem_.like_k(array, first).from(keys.first));
      problem_.zero_like_k(array, first, {j * size_ + keys.count, size_ - keys.count});
    }
  }

  // From all of one head's rows that read the column.
  void collect(Index number, const Column& column) {
    Head head = problem_.head(number);
    const Positions& positions = positions_[number % problem_.heads];
    Index j = column.number, near = std::clamp<Index>(positions.near, 0, problem_.rows);
    // Keys are earlier, which is side 0, for the rows that are later.
    ChannelSums far[] = {seeing_all_[number].from(j + near + 1),
                         seeing_all_[number].before(j - near)};
    auto read_by = [&](Index i) {
      if (head.causal && i <= j) return i == j ? from_own_row(head, number, column) : void();
      if (positions.is_near(i, j)) return from_near_row(head, positions, number, i, column);
      add(far[j > i], rows_[number][i]);
    };
    for (Index i = std::max<Index>(j - near, 0); i < std::min(j + near + 1, problem_.rows); ++i) {
      if (list_.sees_all(number, i)) read_by(i);
    }
    for (Index i : readers_[number][j]) read_by(i);
    for (int side = 0; side < (head.causal ? 1 : 2); ++side) {
      float d_far_bias = from_far_rows(head, far[side], positions.far_bias(side), column);
      if (float* d_bias = d_bias_.part(number, j)) d_bias[side * 2 * head.bias.reach] += d_far_bias;
    }
  }

  // Returns the gradient of `bias`.
  float from_far_rows(const Head& head, const ChannelSums& rows, float bias,
                      const Column& column) const {
    const Index dim = dim_;
    Vec d_bias{};
    for (Index s = 0, token = column.keys.first; s < column.keys.count; ++s, ++token) {
      for (Matrix x : {head.k, head.v}) fetch_ahead(x, token, head.keys, dim);
      for (Index d = 0; head.key_mask[token] && d < dim; d += kLanes) {
        const Sums& sums = rows[d / kLanes];
        Vec weight = exp(load_up_to(head.k[token] + d, dim - d) + sums.top + bias);
        Vec d_v = weight * sums.numerator;
        Vec d_k = d_v * load_up_to(head.v[token] + d, dim - d) + weight * sums.denominator;
        column.add(s, d, d_k, d_v);
        d_bias += d_k;
      }
    }
    return sum_lanes(d_bias);
  }

  // A causal row over its own block, pair by pair.
  void from_own_row(const Head& head, Index number, const Column& column) {
    const Index dim = dim_, first = column.keys.first;
    Span queries = head.query_block(column.number);
    Matrix top = tops(head, number, column.number);
    Scratch gradients(size_, 2 * width_);
    query_gradients(head, number, queries, 1, gradients, {});
    for (Index back = 0; back < queries.count; ++back) {
      Vec d_w{};
      for (Index s = 0, t = back; s < column.keys.count && t < queries.count; ++s, ++t) {
        for (Index d = 0; head.key_mask[first + s] && d < dim; d += kLanes) {
          Vec below_top =
              load_up_to(head.k[first + s] + d, dim - d) - load_up_to(top[t] + d, dim - d);
          Vec weight = exp(below_top + head.bias.at(-back));
          Vec d_v = weight * load(gradients[t] + width_ + d);
          Vec d_k =
              d_v * load_up_to(head.v[first + s] + d, dim - d) + weight * load(gradients[t] + d);
          column.add(s, d, d_k, d_v), d_w += d_k;
        }
      }
      if (float* d_bias = d_bias_.part(number, column.number)) {
        d_bias[head.bias.entry(-back)] += sum_lanes(d_w);
      }
    }
  }

  void from_near_row(const Head& head, const Positions& positions, Index number, Index i,
                     const Column& column) {
    Span queries = head.query_block(i), keys = column.keys;
    if (!queries.count) return;
    const Index width = width_;
    Scratch gradients(size_, 2 * width), weights(size_, 2 * width), passed(size_, 2 * width);
    Scratch top(1, dim_), line(1, 2 * size_);
    query_gradients(head, number, queries, positions.unit, gradients, {});
    to_first_querys_units(head, tops(head, number, i), queries.count, gradients);
    top.fill(0), std::copy_n(tops(head, number, i).data, dim_, top.data);
    exponentiate_keys(head, keys, top.data, positions.boost, weights);

    Factor w = positions.between(queries, keys, line.data);
    multiply({w.data, w.depth_step, w.row_step}, gradients, passed,
             {keys.count, queries.count, 2 * width});
    for (Index s = 0; s < keys.count; ++s) {
      for (Index d = 0; head.key_mask[keys.first + s] && d < width; d += kLanes) {
        Vec weight = load(weights[s] + d), d_numerator = load(passed[s] + width + d);
        Vec d_k = weight * load(passed[s] + d) + load(weights[s] + width + d) * d_numerator;
        column.add(s, d, d_k, weight * d_numerator);
      }
    }
    if (float* d_bias = d_bias_.part(number, column.number)) {
      near_bias_gradient(head, queries, keys, w, gradients, weights, d_bias);
    }
  }

  void near_bias_gradient(const Head& head, Span queries, Span keys, Factor w, Matrix gradients,
                          Matrix weights, float* d_bias) const {
    Scratch lanes(2 * width_, size_), tile(kKeysAtOnce, size_), backwards(1, 2 * size_ + kLanes);
    transpose(gradients, queries.count, 2 * width_, lanes);
    // exp(w) with the queries along the lanes. Place i is the diagonal t - s = i - last_key.
    Index last_key = keys.count - 1;
    backwards.fill(0);
    for (Index i = 0; i < last_key + queries.count; ++i) backwards.data[i] = w.data[last_key - i];
    for (Index first = 0; first < keys.count; first += kKeysAtOnce) {
      Span some{keys.first + first, std::min(kKeysAtOnce, keys.count - first)};
      multiply(plain(weights.from(first)), lanes, tile, {some.count, 2 * width_, queries.count});
      for (Index s = 0; s < some.count; ++s) {
        const float* position = backwards.data + last_key - first - s;
        for (Index t = 0; t < queries.count; t += kLanes) {
          store(tile[s] + t, load(tile[s] + t) * load(position + t));
        }
      }
      add_to_bias(tile, head.bias, queries, some, d_bias);
    }
  }

  Problem problem_;
  BlockList list_;
  float *d_q_, *d_k_, *d_v_;
  Index size_, dim_, width_, group_;
  BiasGradient d_bias_;
  std::vector<Positions> positions_;                        // [head]
  std::vector<std::vector<ChannelSums>> rows_;              // [head][row]
  std::vector<RunningSums> seeing_all_;                     // Of the rows that see all.
  std::vector<std::vector<std::vector<int32_t>>> readers_;  // Of the other rows: [head][column].
};

}  // namespace

Plan aft_backward(const Call& call) { return Backward::plan(std::make_shared<Backward>(call)); }

}  // namespace bigbird
