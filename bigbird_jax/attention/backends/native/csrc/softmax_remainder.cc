// Attention over one stand-in key for each block that a row leaves out. It is the fast form of
// `softmax_remainder` in mixers/remainder.py, and docs/bayesian-selector.md has the equations.
#include <cmath>
#include <memory>

#include "kernels.h"
#include "means.h"
#include "running_softmax.h"

namespace bigbird {
namespace {

// The covariances are summed in at most this many parts, whatever the number of threads.
constexpr Index kMostParts = 16;

class Remainder {
 public:
  Remainder(const Problem& problem, const Call& call)
      : head_(problem.head(*problem.input(0).as<int32_t>())),
        left_out_(problem.input(1).as<bool>()),
        pooled_bias_(problem.input(2).as<float>()),
        output_{call.outputs[0].as<float>(), head_.dim},
        weights_{call.outputs[1].as<float>(), call.outputs[2].as<float>()},
        blocks_(problem.rows),
        parts_(std::min(kMostParts, blocks_)),
        width_(padded(head_.dim)),
        q_(head_, blocks_, head_.q, head_.query_mask, head_.scale),
        stand_ins_(blocks_, 2 * width_),
        covariances_(parts_ * head_.dim, 2 * width_),
        offsets_(blocks_),
        all_real_(new bool[blocks_]) {
    std::fill_n(all_real_.get(), blocks_, true);
  }

  static Plan plan(const std::shared_ptr<Remainder>& self) {
    Index tiles = ceil_div(self->head_.block_size, kTile);
    return {{self->blocks_, [=](Index i) { self->q_.measure(i); }},
            {1, [=](Index) { self->q_.finish(); }},
            {self->parts_, [=](Index part) { self->summarize_blocks(part); }},
            {1, [=](Index) { self->average_covariances(); }},
            {self->blocks_ * tiles, [=](Index i) { self->attend(i / tiles, i % tiles); }}};
  }

 private:
  // Each block's mean key and value under the typical query's weights, and their covariances.
  void summarize_blocks(Index part) {
    const Index dim = head_.dim, size = head_.block_size, width = width_;
    Scratch tokens(size, 2 * width), spread(size, dim), shares(1, size);
    Matrix covariances = covariances_.from(part * dim);
    zero_rows(covariances, dim, 2 * width);
    for (Index j = part; j < blocks_; j += parts_) {
      Span span = head_.key_block(j);
      const bool* mask = head_.key_mask + span.first;
      copy_rows(head_.k.from(span.first), mask, span.count, dim, 1, tokens);
      copy_rows(head_.v.from(span.first), mask, span.count, dim, 1, tokens.from(0, width));
      float log_sum = softmax_of_block(head_, span, tokens, q_.overall.data, shares.data);
      multiply(plain(shares), tokens, stand_ins_.from(j), {1, span.count, 2 * width});
      const float* key = stand_ins_[j];
      offsets_[j] = log_sum - dot(key, q_.overall.data, dim);
      for (Index s = 0; s < span.count; ++s) {
        for (Index d = 0; d < width; d += kLanes) {
          Vec centred = load(tokens[s] + d) - load(key + d);
          store(tokens[s] + d, centred), store(spread[s] + d, centred * shares.data[s]);
        }
      }
      Upcoming upcoming;
      Span next = head_.key_block(j + parts_);
      for (Matrix x : {head_.k, head_.v}) upcoming.soon.add(x.from(next.first), next.count, dim);
      multiply_add(transposed(spread), tokens, covariances, {dim, span.count, 2 * width},
                   &upcoming);
    }
  }

  // Leaves the mean over the real blocks in the first part's place.
  void average_covariances() const {
    Index real = blocks_ - std::count(q_.counts.begin(), q_.counts.end(), 0);
    Index size = head_.dim * covariances_.stride;
    for (Index i = 0; i < size; i += kLanes) {
      Vec sum{};
      for (Index part = 0; part < parts_; ++part) sum += load(covariances_.data + part * size + i);
      store(covariances_.data + i, sum / float(std::max<Index>(real, 1)));
    }
  }

  void attend(Index row, Index tile) const {
    Span queries = tile_of(head_.query_block(row), tile);
    Index first = row * head_.block_size + tile * kTile;
    Index room = std::min(kTile, head_.block_size - tile * kTile);
    weights_.from(first).clear(room);
    zero_rows(output_.from(first + queries.count), room - queries.count, head_.dim);
    if (!queries.count) return;

    Scratch bias(1, blocks_);
    for (Index j = 0, cell = row * blocks_; j < blocks_; ++j, ++cell) {
      bias.data[j] = left_out_[cell] ? pooled_bias_[cell] + offsets_[j] : -kInfinity;
    }
    // The stand-ins are one block of keys.
    constexpr float kNoBias[] = {0};
    Head over_stand_ins = head_;
    over_stand_ins.k = stand_ins_, over_stand_ins.v = stand_ins_.from(0, width_);
    over_stand_ins.keys = over_stand_ins.block_size = blocks_;
    over_stand_ins.key_mask = all_real_.get(), over_stand_ins.key_bias = bias.data;
    over_stand_ins.bias = {kNoBias, 0}, over_stand_ins.causal = false;
    RunningSoftmax softmax(over_stand_ins, queries, output_.from(first));
    softmax.attend({nullptr, 1});
    softmax.write_means(weights_.from(first));
    correct(queries, output_.from(first), weights_.from(first));
  }

  // Adds the terms of second order in each query's distance from the typical one.
  void correct(Span queries, Matrix output, Weights weights) const {
    const Index dim = head_.dim, width = width_;
    Scratch distance(kTile, dim), terms(kTile, 2 * width);
    q_.copy(queries, q_.overall.data, distance);
    multiply(plain(distance), covariances_, terms, {queries.count, dim, 2 * width});
    for (Index t = 0; t < queries.count; ++t) {
      if (!(weights.total[t] > 0)) continue;
      float damping = std::sqrt(1 + std::max(dot(terms[t], distance[t], dim), 0.f) / 2);
      weights.top[t] += 2 * (damping - 1);
      for (Index d = 0; d < dim; d += kLanes) {
        Vec shift = load(terms[t] + width + d) * (1 / damping);
        store_up_to(output[t] + d, dim - d, load_up_to(output[t] + d, dim - d) + shift);
      }
    }
  }

  Head head_;
  const bool* left_out_;
  const float* pooled_bias_;
  Matrix output_;
  Weights weights_;
  Index blocks_, parts_, width_;
  Means q_;
  Scratch stand_ins_;    // [blocks, key and value]
  Scratch covariances_;  // [parts, dim, with the key and with the value]
  std::vector<float> offsets_;
  std::unique_ptr<bool[]> all_real_;
};

}  // namespace

Plan softmax_remainder(const Call& call) {
  return Remainder::plan(std::make_shared<Remainder>(Problem(call), call));
}

}  // namespace bigbird
