// The mean and the mean square of every cell's logits, without computing the logits. It is the
// fast form of `logit_moments` in mixers/priors.py, which has the equations.
#include <cmath>
#include <memory>

#include "kernels.h"
#include "means.h"

namespace bigbird {
namespace {

enum Output { kMean, kMeanSquare, kAppeal, kPeak };

// The final product is cut into pieces of this many rows and columns of cells.
constexpr Index kRowsAtOnce = 66, kPanel = 64;
// This many features of a panel stay in the nearest cache while all the rows pass over them.
constexpr Index kDepthAtOnce = 96;

class Moments {
 public:
  Moments(const Problem& problem, const Call& call)
      : head_(problem.head(*problem.input(0).as<int32_t>())),
        outputs_(call.outputs),
        blocks_(problem.rows),
        triangle_(head_.dim * (head_.dim + 1) / 2),
        features_(triangle_ + head_.dim),
        panels_(ceil_div(blocks_, kPanel)),
        q_(head_, blocks_, head_.q, head_.query_mask, head_.scale),
        k_(head_, blocks_, head_.k, head_.key_mask, 1),
        of_queries_(blocks_, features_ + kLanes),
        of_keys_(panels_ * padded(features_), kPanel) {}

  static Plan plan(const std::shared_ptr<Moments>& self) {
    Index n = self->blocks_, groups = ceil_div(n, kLanes), panels = self->panels_;
    return {{n, [=](Index i) { self->describe_queries(i), self->k_.measure(i); }},
            {1, [=](Index) { self->q_.finish(), self->k_.finish(); }},
            {groups, [=](Index i) { self->describe_keys(i * kLanes); }},
            {ceil_div(n, kRowsAtOnce) * panels,
             [=](Index i) { self->multiply_out(i / panels * kRowsAtOnce, i % panels); }}};
  }

 private:
  // A block's features are the upper triangle of E[x x'], row by row, and then E[x]. This writes
  // the triangle, and may overrun it by a vector.
  void write_triangle(Matrix x, Index count, float diagonal, float elsewhere, float* to) const {
    const Index dim = head_.dim;
    Scratch moment(kLanes + 1, dim);
    moment.fill(0);
    for (Index first = 0; first < dim; first += kLanes) {
      Index rows = std::min<Index>(kLanes, dim - first);
      multiply(transposed(x.from(0, first)), x.from(0, first), moment, {rows, count, dim - first});
      for (Index r = 0; r < rows; ++r) {
        Index length = dim - first - r;
        for (Index d = 0; d < length; d += kLanes)
          store(to + d, load(moment[r] + r + d) * elsewhere);
        to[0] = moment[r][r] * diagonal;
        to += length;
      }
    }
  }

  void describe_queries(Index i) {
    q_.measure(i);
    Span span = q_.tokens(i);
    Scratch x(head_.block_size, head_.dim);
    q_.copy(span, nullptr, x);
    // An entry above the diagonal stands for its mirror image too.
    write_triangle(x, span.count, 1 / q_.divisor(i), 2 / q_.divisor(i), of_queries_[i]);
    std::copy_n(q_.of_blocks[i], head_.dim, of_queries_[i] + triangle_);
  }

  // A vector's worth of blocks, which are then laid along the lanes.
  void describe_keys(Index first) const {
    Index count = std::min<Index>(kLanes, blocks_ - first);
    Scratch features(kLanes, features_ + kLanes), x(head_.block_size, head_.dim);
    Scratch mean(1, head_.dim), shares(1, head_.block_size);
    for (Index j = first; j < first + count; ++j) {
      Span span = k_.tokens(j);
      float* to = features[j - first];
      k_.copy(span, k_.overall.data, x);
      write_triangle(x, span.count, 1 / k_.divisor(j), 1 / k_.divisor(j), to);
      for (Index d = 0; d < mean.stride; ++d)
        mean.data[d] = k_.of_blocks[j][d] - k_.overall.data[d];
      std::fill(std::copy_n(mean.data, head_.dim, to + triangle_), to + features.stride, 0.f);

      float appeal = dot(mean.data, q_.overall.data, head_.dim);
      float log_sum = softmax_of_block(head_, span, x, q_.overall.data, shares.data);
      outputs_[kAppeal].as<float>()[j] = appeal;
      outputs_[kPeak].as<float>()[j] = log_sum - std::log(k_.divisor(j)) - appeal;
    }
    transpose(features, count, features_, panel(first / kPanel).from(0, first % kPanel));
  }

  Matrix panel(Index i) const { return of_keys_.from(i * padded(features_)); }

  void multiply_out(Index row, Index i) const {
    Index rows = std::min(kRowsAtOnce, blocks_ - row),
          columns = std::min(kPanel, blocks_ - i * kPanel);
    Scratch cells(kRowsAtOnce, kPanel);
    auto write = [&](Output output, Index first, Index depth) {
      cells.fill(0);
      for (Index end = first + depth; first < end; first += kDepthAtOnce) {
        Index count = std::min(kDepthAtOnce, end - first);
        Upcoming upcoming;
        upcoming.soon.add(panel(i).from(first + count), std::min(count, end - first - count),
                          kPanel);
        multiply_add(plain(of_queries_.from(row, first)), panel(i).from(first), cells,
                     {rows, count, columns}, &upcoming);
      }
      Matrix all{outputs_[output].as<float>(), blocks_};
      store_rows(cells, nullptr, rows, columns, all.from(row, i * kPanel));
    };
    write(kMeanSquare, 0, triangle_);
    write(kMean, triangle_, head_.dim);
  }

  Head head_;
  std::vector<Array> outputs_;
  Index blocks_, triangle_, features_, panels_;
  Means q_, k_;
  Scratch of_queries_;  // [blocks, features]
  Scratch of_keys_;     // [panels, features, kPanel blocks]
};

}  // namespace

Plan logit_moments(const Call& call) {
  return Moments::plan(std::make_shared<Moments>(Problem(call), call));
}

}  // namespace bigbird
