// AFT's output over listed blocks.
#include <memory>

#include "aft_row.h"
#include "kernels.h"

namespace bigbird {
namespace {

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

  void list_blocks(Index number, Index i, Index near, AftRow& row) const {
    auto list = [&](Index j) {
      if (j >= 0 && j < problem_.columns) row.list(j, blocks_[number / group_][j]);
    };
    if (!list_.sees_all(number, i)) {
      Columns columns = list_.columns(number, i);
      for (Index slot = 0; slot < columns.slots; ++slot) list(columns[slot]);
      return;
    }
    near = std::clamp<Index>(near, 0, problem_.columns);
    for (Index j = i - near; j <= i + near; ++j) list(j);
    row.add_far(running_[number / group_].before(i - near), 0);
    row.add_far(running_[number / group_].from(i + near + 1), 1);
  }

  void attend_row(Index number, Index i) const {
    Head head = problem_.head(number);
    const Positions& positions = positions_[number % problem_.heads];
    AftRow row(head, positions, i, true);
    if (row.queries.count) list_blocks(number, i, positions.near, row), row.sum_up();

    const Index size = head.block_size, dim = head.dim, count = row.queries.count;
    float* output = outputs_[0].as<float>();
    problem_.zero_like_q(output, number, {i * size + count, size - count});
    Matrix y = problem_.like_q(output, number).from(row.queries.first);
    Matrix q = head.q.from(row.queries.first);
    for (Index t = 0; t < count; ++t) {
      fetch_ahead(q, t, count, dim), fetch_ahead(y, t, count, dim);
      for (Index d = 0; d < dim; d += kLanes) {
        Vec total = row.is_real(t) ? row.denominator(t, d) : Vec{};
        Vec mean = sigmoid(load_up_to(q[t] + d, dim - d)) * (row.numerator(t, d) / total);
        store_up_to(y[t] + d, dim - d, total == 0 ? Vec{} : mean);
      }
    }
    if (float* total = outputs_[1].as<float>()) {
      Index at = number * problem_.rows + i;
      row.write_weight(total + at * size * dim, outputs_[2].as<float>() + at * dim);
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
