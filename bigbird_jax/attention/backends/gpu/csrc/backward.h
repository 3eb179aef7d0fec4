// The backward pass, from the saved log-sum-exp: one kernel by rows for q and the bias, and one by
// columns for k and v. That takes 7 products a tile where atomic sums would take 5, and it keeps
// the gradients of q, k and v the same from run to run.
#pragma once

#include "jobs.h"

namespace bigbird {

// A tile of queries has 64 log-sum-exps in base 2, and then 64 deltas: the weighted mean of the
// gradients of a query's weights, which is d_output . output.
constexpr int kStatistics = 2 * kTile;

template <int kFloats>
DEVICE void save_sums(const Arguments& a, int first, const Channels& sums) {
#pragma unroll
  for (int i = 0; i < Channels::kSize; ++i) saved<kFloats>(a, job(), first + i) = sums[i];
}

template <int kFloats>
DEVICE void add_parts(const Arguments& a, Parts parts, int first, Channels& sums) {
  for (int part = parts.first; part < parts.first + parts.count; ++part) {
#pragma unroll
    for (int i = 0; i < Channels::kSize; ++i) sums[i] += saved<kFloats>(a, part, first + i);
  }
}

// Adds the logits' gradients to the entries of the bias table.
class BiasGradient {
 public:
  // `scratch` is a stage that the job has done with.
  DEVICE void add(const Head& head, const Scores& d_logits, int ahead, Address scratch) {
    if (head.bias_varies(ahead)) return add_diagonals(head, d_logits, ahead, scratch);
    float sum = 0;
#pragma unroll
    for (int i = 0; i < Scores::kSize; ++i) sum += d_logits[i];
    earlier_ += ahead < 0 ? sum : 0;
    later_ += ahead < 0 ? 0 : sum;
  }

  DEVICE void finish(const Head& head) const {
    float earlier = warp_sum(earlier_), later = warp_sum(later_);
    if (lane() == 0) add_at(head, -head.a.reach, earlier);
    if (lane() == 1) add_at(head, head.a.reach, later);
  }

 private:
  static_assert(kTile * kTile * sizeof(float) <= 2 * kTileBytes, "A stage must hold the scores.");

  DEVICE static void add_at(const Head& head, int distance, float x) {
    if (x != 0) add_atomically(at<float>(head.a.d_bias, head.bias_entry(distance)), x);
  }

  // Each of 127 threads sums one diagonal.
  DEVICE static void add_diagonals(const Head& head, const Scores& d_logits, int ahead,
                                   Address scratch) {
    auto place = [=](int row, int column) {
      return scratch + 4 * (row * kTile + (column ^ (row % 4 * 8)));
    };
    barrier();
#pragma unroll
    for (int i = 0; i < Scores::kSize; i += 2) {
      write_shared(place(row_of(i), column_of(i)), d_logits[i], d_logits[i + 1]);
    }
    barrier();
    int diagonal = thread() - (kTile - 1);
    float sum = 0;
#pragma unroll 8
    for (int row = 0; row < kTile; ++row) {
      int column = row + diagonal;
      if (column >= 0 && column < kTile) sum += read_shared(place(row, column));
    }
    add_at(head, ahead + diagonal, sum);
  }

  // The sums of the tiles that lie wholly beyond the bias's reach.
  float earlier_ = 0, later_ = 0;
};

// -> d_q, d_bias
KERNEL(backward_rows, kHeadDim <= 64 ? 3 : 2) {
  RowJob job(a);
  Head head(a, job.number);
  Tile queries = head.queries(job.row, job.within);
  SharedRows q{shared_tile(4)}, d_output{shared_tile(5)};
  head.like_q(a.q).fetch(q.tile, queries);
  head.like_q(a.d_output).fetch(d_output.tile, queries);
  float log_weight[2], delta[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    Index place = head.place(queries) * kStatistics + row_of_half(half);
    log_weight[half] = read<float>(a.statistics, place);
    delta[half] = read<float>(a.statistics, place + kTile);
  }

  Channels d_q;
  BiasGradient d_bias;
  keys_and_values(head, job, queries).run([&](const Tile& keys, int stage, int) {
    Scores logits = dot_products(q, staged(stage, 0));
    head.to_logits<false>(logits, queries, keys);
    Scores d_logits = dot_products(d_output, staged(stage, 1));
#pragma unroll
    for (int i = 0; i < Scores::kSize; ++i) {
      d_logits[i] = exp_2(logits[i] - log_weight[half_of(i)]) * (d_logits[i] - delta[half_of(i)]);
    }
    add_weighted(d_q, d_logits, staged(stage, 0));
    if (a.bias.data) d_bias.add(head, d_logits, keys.first - queries.first, staged(stage, 0));
  });
  if (a.bias.data) d_bias.finish(head);
  if (a.parts_only) return save_sums<Channels::kSize>(a, 0, d_q);
  add_parts<Channels::kSize>(a, job.parts, 0, d_q);

  write_tile(staged(0, 0), d_q, a.scale, a.scale);
  barrier();
  head.like_q(a.d_q).store(staged(0, 0), queries, a.block_size);
}

// -> d_k, d_v. Its scores have the keys as their rows, so no product needs a transposition.
KERNEL(backward_columns, 2) {
  ColumnJob job(a);
  Head head(a, job.number);
  Tile keys = head.keys(job.column, job.within);
  // Most runs of cells are no part, and nothing will ask for them.
  if (job.column < 0 || job.column >= num_columns(a)) return;
  SharedRows k{shared_tile(4)}, v{shared_tile(5)};
  head.like_k(a.k).fetch(k.tile, keys);
  head.like_k(a.v).fetch(v.tile, keys);

  auto statistics = [](int stage, int i) { return shared_tile(6) + 4 * (stage * kStatistics + i); };
  auto find = [&](int i, int within) {
    Tile queries = head.queries(job.row(head, i), within);
    return head.connects(queries, keys) ? queries : Tile{};
  };
  auto fetch = [&](const Tile& queries, int stage) {
    head.like_q(a.q).fetch(staged(stage, 0), queries);
    head.like_q(a.d_output).fetch(staged(stage, 1), queries);
    if (int i = 4 * thread(); i < kStatistics) {
      const float* from = at<float>(a.statistics, head.place(queries) * kStatistics + i, 4);
      copy_in(statistics(stage, i), from, true);
    }
  };

  Channels d_k, d_v;
  Pipeline(a, job.length(), find, fetch).run([&](const Tile& queries, int stage, int) {
    Scores weights = dot_products(k, staged(stage, 0));
    head.to_logits<true>(weights, queries, keys);
#pragma unroll
    for (int group = 0; group < kTile / 8; ++group) {
      float log_weight[2];
      read_shared(statistics(stage, column_of(4 * group)), log_weight);
#pragma unroll
      for (int i = 4 * group; i < 4 * group + 4; ++i) {
        weights[i] = exp_2(weights[i] - log_weight[i % 2]);
      }
    }
    add_weighted(d_v, weights, staged(stage, 1));
    Scores d_logits = dot_products(v, staged(stage, 1));
#pragma unroll
    for (int group = 0; group < kTile / 8; ++group) {
      float delta[2];
      read_shared(statistics(stage, kTile + column_of(4 * group)), delta);
#pragma unroll
      for (int i = 4 * group; i < 4 * group + 4; ++i) {
        d_logits[i] = weights[i] * (d_logits[i] - delta[i % 2]);
      }
    }
    add_weighted(d_k, d_logits, staged(stage, 0));
  });
  constexpr int kFloats = 2 * Channels::kSize;
  if (a.parts_only) {
    save_sums<kFloats>(a, 0, d_k);
    return save_sums<kFloats>(a, Channels::kSize, d_v);
  }
  add_parts<kFloats>(a, job.parts, 0, d_k);
  add_parts<kFloats>(a, job.parts, Channels::kSize, d_v);

  write_tile(staged(0, 0), d_k, a.scale, a.scale);
  write_tile(staged(0, 1), d_v, 1, 1);
  barrier();
  head.like_d_k(a.d_k).store(staged(0, 0), keys, a.block_size);
  head.like_d_k(a.d_v).store(staged(0, 1), keys, a.block_size);
}

}  // namespace bigbird
