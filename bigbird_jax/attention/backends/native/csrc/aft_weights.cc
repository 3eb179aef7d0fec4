// AFT's weights without its values, which is what the Bayesian selector observes.
#include <memory>

#include "aft_row.h"
#include "kernels.h"

namespace bigbird {
namespace {

enum Input { kNumber, kBlockTotal, kBlockTop, kRows, kColumns, kOtherRows, kOtherTotal, kOtherTop };

// Some rows of one head, each with its listed blocks.
struct Listed {
  explicit Listed(const Problem& problem)
      : head(problem.head(*problem.input(kNumber).as<int32_t>())),
        positions(head),
        rows(problem.input(kRows).as<int32_t>()),
        columns(problem.input(kColumns).as<int32_t>()),
        num_rows(problem.input(kColumns).shape[0]),
        slots(problem.input(kColumns).shape[1]),
        blocks(problem.columns, no_sums(head.dim)) {
    Matrix total{problem.input(kBlockTotal).as<float>(), head.dim};
    Matrix top{problem.input(kBlockTop).as<float>(), head.dim};
    for (Index j = 0; j < problem.columns; ++j) {
      for (Index d = 0; d < head.dim; d += kLanes) {
        blocks[j][d / kLanes].top = load_up_to(top[j] + d, head.dim - d);
        blocks[j][d / kLanes].denominator = load_up_to(total[j] + d, head.dim - d);
      }
    }
  }

  void list(Index cell, AftRow& row) const {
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
float mean_share(const AftRow& own, Matrix other, const float* other_top, Index dim) {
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

Plan aft_block_weights(const Call& call) {
  Problem problem(call);
  Head head = problem.head(*problem.input(kNumber).as<int32_t>());
  Matrix total{call.outputs[0].as<float>(), head.dim}, top{call.outputs[1].as<float>(), head.dim};
  auto weigh_block = [=](Index j) {
    ChannelSums sums = block_sums(head, head.key_block(j), false);
    for (Index d = 0; d < head.dim; d += kLanes) {
      store_up_to(total[j] + d, head.dim - d, sums[d / kLanes].denominator);
      store_up_to(top[j] + d, head.dim - d, sums[d / kLanes].top);
    }
  };
  return {{problem.columns, weigh_block}};
}

Plan aft_weight(const Call& call) {
  auto listed = std::make_shared<Listed>(Problem(call));
  float *total = call.outputs[0].as<float>(), *top = call.outputs[1].as<float>();
  auto weigh_row = [=](Index i) {
    const Head& head = listed->head;
    AftRow row(head, listed->positions, listed->rows[i], false);
    for (Index slot = 0; slot < listed->slots; ++slot) listed->list(i * listed->slots + slot, row);
    row.sum_up();
    store_rows(row.top, nullptr, 1, head.dim, {top + i * head.dim, 0});
    Matrix totals{total + i * head.block_size * head.dim, head.dim};
    for (Index t = 0; t < head.block_size; ++t) {
      for (Index d = 0; d < head.dim; d += kLanes) {
        store_up_to(totals[t] + d, head.dim - d, row.is_real(t) ? row.denominator(t, d) : Vec{});
      }
    }
  };
  return {{listed->num_rows, weigh_row}};
}

Plan aft_shares(const Call& call) {
  Problem problem(call);
  auto listed = std::make_shared<Listed>(problem);
  float *total = problem.input(kOtherTotal).as<float>(),
        *top = problem.input(kOtherTop).as<float>();
  const int32_t* other_rows = problem.input(kOtherRows).as<int32_t>();
  Index last_other = problem.input(kOtherTotal).shape[0] - 1;
  float* shares = call.outputs[0].as<float>();
  auto weigh_cell = [=](Index cell) {
    Index i = cell / listed->slots, size = listed->head.block_size, dim = listed->head.dim;
    AftRow row(listed->head, listed->positions, listed->rows[i], false);
    listed->list(cell, row);
    row.sum_up();
    Index other = std::clamp<Index>(other_rows[i], 0, last_other);
    shares[cell] = mean_share(row, {total + other * size * dim, dim}, top + other * dim, dim);
  };
  return {{listed->num_rows * listed->slots, weigh_cell}};
}

}  // namespace bigbird
