// AFT's output over listed blocks.
#include <memory>

#include "aft_row.h"
#include "kernels.h"

namespace bigbird {
namespace {

// A causal query's sums, with the keys from `first` to its own added `times` times. The query has a
// top of its own, since one taken over later keys could underflow all that it sees.
Sums with_own_block(const Head& head, Index first, Index t, Index d, float times, Sums earlier) {
  const Index query = first + t, rest = head.dim - d;
  Vec top = earlier.top;
  for (Index s = first; s <= query; ++s) {
    if (head.key_mask[s]) top = max(load_up_to(head.k[s] + d, rest), top);
  }
  Sums sums = earlier.in_units_of(top);
  for (Index s = first; s <= query; ++s) {
    if (!head.key_mask[s]) continue;
    Vec weight = times * exp(load_up_to(head.k[s] + d, rest) - top + head.bias.at(s - query));
    sums.numerator += weight * load_up_to(head.v[s] + d, rest);
    sums.denominator += weight;
  }
  return sums;
}

class Forward {
 public:
  explicit Forward(const Call& call)
      : problem_(call),
        list_(problem_),
        outputs_(call.outputs),
        group_(problem_.heads / problem_.key_heads),
        blocks_(problem_.batch * problem_.key_heads, std::vector<ChannelSums>(problem_.columns)),
        running_(blocks_.size()) {
    for (Index h = 0; h < problem_.heads; ++h) positions_.emplace_back(problem_.head(h));
  }

  static Plan plan(const std::shared_ptr<Forward>& self) {
    const Problem& p = self->problem_;
    Index key_heads = p.batch * p.key_heads, rows = p.rows;
    return {{key_heads * rows, [=](Index i) { self->sum_block(i / rows, i % rows); }},
            {key_heads, [=](Index i) { self->run_sums(i); }},
            {p.batch * p.heads * rows, [=](Index i) { self->attend_row(i / rows, i % rows); }}};
  }

 private:
  void sum_block(Index key_head, Index column) {
    Head head = problem_.head(key_head * group_);
    blocks_[key_head][column] = block_sums(head, head.key_block(column), true);
  }

  void run_sums(Index key_head) { running_[key_head] = {blocks_[key_head], problem_.dim}; }

  // Returns how often a causal row lists its own block, which is left out here.
  Index list_blocks(const Head& head, Index number, Index i, Index near, AftRow& row) const {
    Index own = 0, end = head.causal ? i : problem_.columns;
    auto list = [&](Index j) {
      if (j >= 0 && j < end) row.list(j, blocks_[number / group_][j]);
      own += head.causal && j == i;
    };
    if (!list_.sees_all(number, i)) {
      Columns columns = list_.columns(number, i);
      for (Index slot = 0; slot < columns.slots; ++slot) list(columns[slot]);
      return own;
    }
    near = std::clamp<Index>(near, 0, problem_.columns);
    for (Index j = i - near; j <= i + near; ++j) list(j);
    row.add_far(running_[number / group_].before(i - near), 0);
    if (!head.causal) row.add_far(running_[number / group_].from(i + near + 1), 1);
    return own;
  }

  void attend_row(Index number, Index i) const {
    Head head = problem_.head(number);
    const Positions& positions = positions_[number % problem_.heads];
    AftRow row(head, positions, i, true);
    const Index size = head.block_size, dim = head.dim, count = row.queries.count;
    Index own = count ? list_blocks(head, number, i, positions.near, row) : 0;
    row.sum_up();

    float *output = outputs_[0].as<float>(), *total = outputs_[1].as<float>();
    problem_.zero_like_q(output, number, {i * size + count, size - count});
    Matrix y = problem_.like_q(output, number).from(row.queries.first);
    Matrix q = head.q.from(row.queries.first), totals, tops;
    if (total) {
      // Only a causal row needs a top for each query.
      Index at = number * problem_.rows + i, num_tops = head.causal ? size : 1;
      totals = {total + at * size * dim, dim};
      tops = {outputs_[2].as<float>() + at * num_tops * dim, head.causal ? dim : 0};
      zero_rows(totals.from(count), size - count, dim);
      std::fill_n(tops.data, num_tops * dim, kEmpty);
    }
    for (Index t = 0; t < count; ++t) {
      fetch_ahead(q, t, count, dim), fetch_ahead(y, t, count, dim);
      for (Index d = 0; d < dim; d += kLanes) {
        Sums sums = row.sums(t, d);
        if (own) sums = with_own_block(head, row.queries.first, t, d, own, sums);
        Vec weight = row.is_real(t) ? sums.denominator : Vec{};
        Vec mean = sigmoid(load_up_to(q[t] + d, dim - d)) * (sums.numerator / weight);
        store_up_to(y[t] + d, dim - d, weight == 0 ? Vec{} : mean);
        if (!total) continue;
        store_up_to(totals[t] + d, dim - d, weight), store_up_to(tops[t] + d, dim - d, sums.top);
      }
    }
  }

  Problem problem_;
  BlockList list_;
  std::vector<Array> outputs_;
  Index group_;
  std::vector<Positions> positions_;              // [head]
  std::vector<std::vector<ChannelSums>> blocks_;  // [key head][column]
  std::vector<RunningSums> running_;
};

}  // namespace

Plan aft_forward(const Call& call) { return Forward::plan(std::make_shared<Forward>(call)); }

}  // namespace bigbird
