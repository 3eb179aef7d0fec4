#include "problem.h"

namespace bigbird {
namespace {

// In the order of operands.py.
enum Input { kSettings, kScale, kQ, kK, kV, kQueryMask, kKeyMask, kPairs, kStart, kBias };
enum Setting { kBlockSize, kCausal };
enum ListInput { kDense, kListed, kGlobalRows };

constexpr float kNoBias[] = {0};

}  // namespace

Problem::Problem(const Call& call) : inputs_(call.inputs) {
  const auto &q = inputs_[kQ].shape, &k = inputs_[kK].shape;
  batch = q[0], queries = q[1], heads = q[2], dim = q[3];
  keys = k[1], key_heads = k[2];
  block_size = inputs_[kSettings].as<int32_t>()[kBlockSize];
  rows = ceil_div(queries, block_size), columns = ceil_div(keys, block_size);
  bias_size = inputs_[kBias].size() / heads;
}

Index Problem::start(Index number) const {
  Index given = inputs_[kStart].as<int32_t>()[number / heads];
  return std::clamp<Index>(given, 0, std::min(queries, keys) - 1);
}

Head Problem::head(Index number) const {
  number = std::clamp<Index>(number, 0, batch * heads - 1);
  Index b = number / heads, h = number % heads, first = start(number);
  const bool* pairs = inputs_[kPairs].as<bool>();
  if (pairs) {
    const auto& shape = inputs_[kPairs].shape;  // Its first two axes may have size 1.
    pairs += ((b % shape[0] * shape[1] + h % shape[1]) * queries + first) * keys + first;
  }
  const float* table = bias_size ? inputs_[kBias].as<float>() + h * bias_size : kNoBias;
  return {like_q(inputs_[kQ].as<float>(), number),
          like_k(inputs_[kK].as<float>(), number),
          like_k(inputs_[kV].as<float>(), number),
          inputs_[kQueryMask].as<bool>() + b * queries + first,
          inputs_[kKeyMask].as<bool>() + b * keys + first,
          pairs,
          keys,
          {table, bias_size / 2},
          queries - first,
          keys - first,
          dim,
          block_size,
          *inputs_[kScale].as<float>(),
          inputs_[kSettings].as<int32_t>()[kCausal] != 0};
}

Matrix Problem::like_q(float* array, Index number) const {
  Index token = number / heads * queries + start(number);
  return {array + (token * heads + number % heads) * dim, heads * dim};
}

Matrix Problem::like_k(float* array, Index number) const {
  Index token = number / heads * keys + start(number);
  Index key_head = number % heads / (heads / key_heads);
  return {array + (token * key_heads + key_head) * dim, key_heads * dim};
}

void Problem::zero(Matrix from_start, Index start, Index length, Span places) const {
  for (Index place = places.first; place < std::min(places.end(), length); ++place) {
    zero_rows(from_start.from(place + start < length ? place : place - length), 1, dim);
  }
}

void Problem::zero_like_q(float* array, Index number, Span places) const {
  zero(like_q(array, number), start(number), queries, places);
}

void Problem::zero_like_k(float* array, Index number, Span places) const {
  zero(like_k(array, number), start(number), keys, places);
}

BlockList::BlockList(const Problem& problem)
    : dense_(*problem.input(kDense).as<bool>()),
      listed_(problem.input(kListed).as<int32_t>()),
      global_rows_(problem.input(kGlobalRows).as<int32_t>()),
      heads_(problem.heads),
      rows_(problem.rows),
      columns_(problem.columns),
      slots_(problem.input(kListed).shape.back()),
      num_global_(problem.input(kGlobalRows).shape.back()) {}

std::vector<std::vector<int32_t>> BlockList::readers(Index number, bool with_global_rows) const {
  std::vector<std::vector<int32_t>> found(columns_);
  for (Index row = 0; row < rows_; ++row) {
    if (sees_all(number, row) && !with_global_rows) continue;
    Columns listed = columns(number, row);
    for (Index slot = 0; slot < listed.slots; ++slot) {
      if (listed[slot] >= 0 && listed[slot] < columns_) found[listed[slot]].push_back(row);
    }
  }
  return found;
}

BiasGradient::BiasGradient(const Problem& problem, Index parts_per_head, float* total)
    : batch_(problem.batch),
      heads_(problem.heads),
      size_(problem.bias_size),
      parts_per_head_(parts_per_head),
      total_(total),
      parts_(batch_ * heads_ * parts_per_head * size_) {}

void BiasGradient::add_up(Index head) {
  if (!total_) return;
  std::vector<double> sums(size_);
  for (Index b = 0; b < batch_; ++b) {
    for (Index i = 0; i < parts_per_head_; ++i) {
      const float* one = part(b * heads_ + head, i);
      for (Index entry = 0; entry < size_; ++entry) sums[entry] += one[entry];
    }
  }
  std::copy(sums.begin(), sums.end(), total_ + head * size_);
}

void add_to_bias(Matrix tile, const RelativeBias& bias, Span queries, Span keys, float* gradient) {
  if (Index entry = bias.only_entry(queries, keys); entry >= 0) {
    Vec sum{};
    for (Index s = 0; s < keys.count; ++s) {
      Vec row{};
      for (Index t = 0; t < queries.count; t += kLanes) row += load(tile[s] + t);
      sum += row;
    }
    gradient[entry] += sum_lanes(sum);
    return;
  }
  // Place i holds the diagonal on which t - s = i - last_key.
  Index last_key = keys.count - 1;
  Scratch diagonals(1, last_key + padded(queries.count));
  diagonals.fill(0);
  for (Index s = 0; s < keys.count; ++s) {
    float* to = diagonals.data + last_key - s;
    for (Index t = 0; t < queries.count; t += kLanes)
      store(to + t, load(to + t) + load(tile[s] + t));
  }
  for (Index i = 0; i < last_key + queries.count; ++i) {
    gradient[bias.entry(keys.first + last_key - queries.first - i)] += diagonals.data[i];
  }
}

}  // namespace bigbird
