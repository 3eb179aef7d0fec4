// The forward pass, as in FlashAttention-2 (Dao 2023, algorithm 1), and each block's own weight.
#pragma once

#include "jobs.h"

namespace bigbird {

// The softmax so far of a thread's two rows, in units of 2^top. A row's four lanes share its top,
// and each has its own share of the total.
struct RunningSoftmax {
  float top[2] = {kEmpty, kEmpty}, total[2] = {};

  // Makes room for logits up to `other`, and returns the factor that the sums so far need.
  DEVICE float raise(int half, float other) {
    float old = top[half];
    top[half] = larger(old, other);
    float factor = exp_2(old - top[half]);
    total[half] *= factor;
    return factor;
  }

  // Turns the logits into weights.
  DEVICE void add(Scores& scores, float (&factor)[2]) {
    float largest[2] = {kEmpty, kEmpty};
#pragma unroll
    for (int i = 0; i < Scores::kSize; ++i) {
      largest[half_of(i)] = larger(largest[half_of(i)], scores[i]);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) factor[half] = raise(half, row_max(largest[half]));
#pragma unroll
    for (int i = 0; i < Scores::kSize; ++i) {
      scores[i] = exp_2(scores[i] - top[half_of(i)]);
      total[half_of(i)] += scores[i];
    }
  }

  // Writes the row's log-sum-exp into a [tiles, 64], and returns 1 over its total, or 0 if empty.
  DEVICE float finish(int half, const Array& log_weight, Index tile) const {
    float sum = row_sum(total[half]);
    if (lane() % 4 == 0) {
      float log = sum == 0 ? kEmpty : (top[half] + log_2(sum)) / kLog2E;
      *at<float>(log_weight, tile * kTile + row_of_half(half)) = log;
    }
    return sum == 0 ? 0 : 1 / sum;
  }
};

// A part holds the sums of the values, and then the two tops and the two totals.
constexpr int kForwardFloats = Channels::kSize + 4;

DEVICE void save_part(const Arguments& a, const RunningSoftmax& softmax, const Channels& sums) {
#pragma unroll
  for (int i = 0; i < Channels::kSize; ++i) saved<kForwardFloats>(a, job(), i) = sums[i];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    saved<kForwardFloats>(a, job(), Channels::kSize + half) = softmax.top[half];
    saved<kForwardFloats>(a, job(), Channels::kSize + 2 + half) = softmax.total[half];
  }
}

DEVICE void add_part(const Arguments& a, int part, RunningSoftmax& softmax, Channels& sums) {
  float ours[2], theirs[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float top = saved<kForwardFloats>(a, part, Channels::kSize + half);
    ours[half] = softmax.raise(half, top);
    theirs[half] = exp_2(top - softmax.top[half]);
    softmax.total[half] +=
        saved<kForwardFloats>(a, part, Channels::kSize + 2 + half) * theirs[half];
  }
#pragma unroll
  for (int i = 0; i < Channels::kSize; ++i) {
    sums[i] = sums[i] * ours[half_of(i)] + saved<kForwardFloats>(a, part, i) * theirs[half_of(i)];
  }
}

// -> output, log_weight
KERNEL(forward, kHeadDim <= 64 ? 3 : 2) {
  RowJob job(a);
  Head head(a, job.number);
  Tile queries = head.queries(job.row, job.within);
  Address q = shared_tile(4);
  head.like_q(a.q).fetch(q, queries);
  auto pipeline = keys_and_values(head, job, queries);
  HeldRows rows(q);

  RunningSoftmax softmax;
  Channels sums;
  pipeline.run([&](const Tile& keys, int stage, int) {
    Scores scores = dot_products(rows, staged(stage, 0));
    head.to_logits<false>(scores, queries, keys);
    float factor[2];
    softmax.add(scores, factor);
#pragma unroll
    for (int i = 0; i < Channels::kSize; ++i) sums[i] *= factor[half_of(i)];
    add_weighted(sums, scores, staged(stage, 1));
  });
  if (a.parts_only) return save_part(a, softmax, sums);
  for (int i = 0; i < job.parts.count; ++i) add_part(a, job.parts.first + i, softmax, sums);

  float first = softmax.finish(0, a.log_weight, head.place(queries));
  float second = softmax.finish(1, a.log_weight, head.place(queries));
  write_tile(staged(0, 0), sums, first, second);
  barrier();
  head.like_q(a.output).store(staged(0, 0), queries, a.block_size);
}

// head, rows [R], columns [R, M] -> log_weight [R, tiles of queries, M, tiles of keys, 64].
// A job takes `part_size` slots of a row.
KERNEL(block_weights, 3) {
  int rest = job(), tiles = tiles_in_block(a);
  int begin = take(rest, ceil_div(a.slots, a.part_size)) * a.part_size;
  int length = smaller(a.part_size, a.slots - begin);
  Index first_result = (Index(rest) * a.slots + begin) * tiles;
  int within = take(rest, tiles);
  Head head(a, read<int>(a.head, 0));
  Tile queries = head.queries(read<int>(a.rows, rest), within);
  head.like_q(a.q).fetch(shared_tile(2), queries);

  auto find = [&](int i, int within) {
    Tile keys = head.keys(read<int>(a.columns, Index(rest) * a.slots + begin + i), within);
    return head.connects(queries, keys) ? keys : Tile{};
  };
  auto fetch = [&](const Tile& keys, int stage) {
    head.like_k(a.k).fetch(shared_tile(stage), keys);
  };
  Pipeline pipeline(a, length, find, fetch);
  HeldRows rows(shared_tile(2));

  auto write = [&](const RunningSoftmax& softmax, int step) {
    softmax.finish(0, a.log_weight, first_result + step);
    softmax.finish(1, a.log_weight, first_result + step);
  };
  int written = 0;
  pipeline.run([&](const Tile& keys, int stage, int step) {
    Scores scores = dot_products(rows, shared_tile(stage));
    head.to_logits<false>(scores, queries, keys);
    RunningSoftmax softmax;
    float factor[2];
    softmax.add(scores, factor);
    while (written < step) write({}, written++);
    write(softmax, written++);
  });
  while (written < length * tiles) write({}, written++);
}

}  // namespace bigbird
