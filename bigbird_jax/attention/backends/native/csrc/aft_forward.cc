// AFT over listed blocks: its output, and the weights that the Bayesian selector observes.
#include <memory>

#include "aft.h"
#include "kernels.h"

namespace bigbird {
namespace {

// One row's two sums, gathered from its near blocks' products and its far blocks' sums.
class Row {
 public:
  Row(const Head& head, const Positions& positions, Index row, bool with_values)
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
    Upcoming upcoming;
    upcoming.soon.add(head_.q.from(queries.first), queries.count, head_.dim);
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
  Vec numerator(Index t, Index d) const {
    return load(near_[t] + width_ + d) * positions_.unit + far_[d / kLanes].numerator;
  }

  bool is_real(Index t) const { return t < queries.count && head_.query_mask[queries.first + t]; }

  // The denominators as [block_size, dim], with 0 for masked queries, and their units as [dim].
  void write_weight(float* total, float* top_out) const {
    Index dim = head_.dim;
    store_rows(top, nullptr, 1, dim, {top_out, dim});
    for (Index t = 0; t < head_.block_size; ++t) {
      for (Index d = 0; d < dim; d += kLanes) {
        store_up_to(total + t * dim + d, dim - d, is_real(t) ? denominator(t, d) : Vec{});
      }
    }
  }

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
    blocks_[key_head][column] = block_sums(head, head.key_block(column));
  }

  void run_sums(Index key_head) { running_[key_head] = {blocks_[key_head], problem_.dim}; }

  void list_blocks(Index number, Index i, Index near, Row& row) const {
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
    Row row(head, positions, i, true);
    if (row.queries.count) list_blocks(number, i, positions.near, row), row.sum_up();

    const Index size = head.block_size, dim = head.dim, count = row.queries.count;
    float* output = outputs_[0].as<float>();
    problem_.zero_like_q(output, number, {i * size + count, size - count});
    Matrix y = problem_.like_q(output, number).from(row.queries.first);
    Matrix q = head.q.from(row.queries.first);
    for (Index t = 0; t < count; ++t) {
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
  std::vector<Positions> positions_;               // [head]
  std::vector<std::vector<ChannelSums>> blocks_;  // [key head][column]
  std::vector<RunningSums> running_;
};

// Some rows of one head, as `aft_weight` and `aft_shares` are given them.
struct Listed {
  explicit Listed(const Problem& problem)
      : head(problem.head(*problem.input(0).as<int32_t>())),
        positions(head),
        rows(problem.input(1).as<int32_t>()),
        columns(problem.input(2).as<int32_t>()),
        num_rows(problem.input(2).shape[0]),
        slots(problem.input(2).shape[1]),
        blocks(problem.columns) {}

  static Phase sum_blocks(const std::shared_ptr<Listed>& self) {
    return {Index(self->blocks.size()), [self](Index j) {
              self->blocks[j] = block_sums(self->head, self->head.key_block(j));
            }};
  }

  void list(Index cell, Row& row) const {
    Index column = columns[cell];
    if (column >= 0 && column < Index(blocks.size())) row.list(column, blocks[column]);
  }

  Head head;
  Positions positions;
  const int32_t *rows, *columns;
  Index num_rows, slots;
  std::vector<ChannelSums> blocks;
};

// The mean over real queries and channels of own / (own + other).
float mean_share(const Row& own, Matrix other, const float* other_top, Index dim) {
  Vec sum{};
  for (Index d = 0; d < dim; d += kLanes) {
    Vec own_top = load(own.top.data + d), rest_top = load_up_to(other_top + d, dim - d);
    Vec top = max(own_top, rest_top), part{};
    Vec own_half = exp((own_top - top) * .5f), rest_half = exp((rest_top - top) * .5f);
    for (Index t = 0; t < own.queries.count; ++t) {
      if (!own.is_real(t)) continue;
      Vec weight = own.denominator(t, d) * own_half * own_half;
      Vec rest = load_up_to(other[t] + d, dim - d) * rest_half * rest_half;
      part += weight > 0 ? weight / (weight + rest) : Vec{};
    }
    sum += lane_numbers() < int32_t(dim - d) ? part : Vec{};
  }
  Index real = 0;
  for (Index t = 0; t < own.queries.count; ++t) real += own.is_real(t);
  return sum_lanes(sum) / float(std::max<Index>(real, 1) * dim);
}

}  // namespace

Plan aft_forward(const Call& call) { return Forward::plan(std::make_shared<Forward>(call)); }

Plan aft_weight(const Call& call) {
  auto listed = std::make_shared<Listed>(Problem(call));
  float *total = call.outputs[0].as<float>(), *top = call.outputs[1].as<float>();
  auto weigh_row = [=](Index i) {
    const Head& head = listed->head;
    Row row(head, listed->positions, listed->rows[i], false);
    for (Index slot = 0; slot < listed->slots; ++slot) listed->list(i * listed->slots + slot, row);
    row.sum_up();
    row.write_weight(total + i * head.block_size * head.dim, top + i * head.dim);
  };
  return {Listed::sum_blocks(listed), {listed->num_rows, weigh_row}};
}

Plan aft_shares(const Call& call) {
  Problem problem(call);
  auto listed = std::make_shared<Listed>(problem);
  float *total = problem.input(3).as<float>(), *top = problem.input(4).as<float>();
  float* shares = call.outputs[0].as<float>();
  auto weigh_cell = [=](Index cell) {
    Index i = cell / listed->slots, size = listed->head.block_size, dim = listed->head.dim;
    Row row(listed->head, listed->positions, listed->rows[i], false);
    listed->list(cell, row);
    row.sum_up();
    shares[cell] = mean_share(row, {total + i * size * dim, dim}, top + i * dim, dim);
  };
  return {Listed::sum_blocks(listed), {listed->num_rows * listed->slots, weigh_cell}};
}

}  // namespace bigbird
