// Each row's best open blocks, by given scores or by random ones.
#include <algorithm>
#include <cfloat>
#include <cmath>
#include <vector>

#include "kernels.h"
#include "simd.h"

namespace bigbird {
namespace {

using Words = uint32_t __attribute__((vector_size(4 * kLanes)));

// A task takes about this many cells, since a short row is less work than handing it out.
constexpr Index kCellsAtOnce = 1 << 14;
constexpr Index kShortRow = 256;
constexpr int kDrawsAtOnce = 4;

// The best blocks offered so far, best first. Ties go to the one offered earlier.
class Leaders {
 public:
  Leaders(int32_t* picks, Index count) : picks_(picks), scores_(count, -kInfinity) {
    std::fill_n(picks, count, -1);
  }

  bool admits(float score) const { return score > scores_.back(); }

  // Whether any of these is worth a closer look, as NaN is, and anything while a slot is empty.
  bool admits_any(Vec scores) const {
    float last = scores_.back();
    return last == -kInfinity || sum_lanes(scores <= last ? Vec{} : splat(1)) > 0;
  }

  void insert(float score, Index block) {
    Index place = scores_.size() - 1;
    for (; place > 0 && score > scores_[place - 1]; --place) {
      scores_[place] = scores_[place - 1], picks_[place] = picks_[place - 1];
    }
    scores_[place] = score, picks_[place] = block;
  }

 private:
  int32_t* picks_;
  std::vector<float> scores_;
};

// The generator's state, or its key, in every lane.
struct Pair {
  Words x, y;
};

// The 20 rounds of Threefry-2x32 (Salmon et al. 2011), which is JAX's generator. It takes several
// vectors at once, since each round of one must wait for the round before.
[[gnu::always_inline]] inline void threefry(const Pair (&keys)[kDrawsAtOnce],
                                            Pair (&states)[kDrawsAtOnce]) {
  constexpr int kRotations[] = {13, 15, 26, 6, 17, 29, 16, 24};
#pragma GCC unroll 21
  for (uint32_t round = 0; round <= 20; ++round) {
#pragma GCC unroll 4
    for (int i = 0; i < kDrawsAtOnce; ++i) {
      auto& [x, y] = states[i];
      if (round > 0) {
        int turn = kRotations[(round - 1) % 8];
        x += y;
        y = (y << turn | y >> (32 - turn)) ^ x;
      }
      const Words key[] = {keys[i].x, keys[i].y, keys[i].x ^ keys[i].y ^ 0x1BD11BDAu};
      if (round % 4 == 0) x += key[round / 4 % 3], y += key[(round / 4 + 1) % 3] + round / 4;
    }
  }
}

// 2^23 times jax.random.uniform(jax.random.fold_in(key, n)), for each n from `first` on.
void draw_uniform(const uint32_t* key, uint32_t first, Vec (&draws)[kDrawsAtOnce]) {
  Pair given[kDrawsAtOnce], folded[kDrawsAtOnce], bits[kDrawsAtOnce] = {};
#pragma GCC unroll 4
  for (int i = 0; i < kDrawsAtOnce; ++i) {
    given[i] = {Words{} + key[0], Words{} + key[1]};
    folded[i] = {Words{}, (Words)lane_numbers() + (first + i * kLanes)};
  }
  threefry(given, folded);
  threefry(folded, bits);
#pragma GCC unroll 4
  for (int i = 0; i < kDrawsAtOnce; ++i) {
    draws[i] = __builtin_convertvector((Ints)((bits[i].x ^ bits[i].y) >> 9), Vec);
  }
}

// As jnp.nan_to_num, so that an open block never loses its place to an empty slot.
float as_finite(float score) {
  return std::isnan(score) ? 0 : std::clamp(score, -FLT_MAX, FLT_MAX);
}

// The same picks as `Leaders` makes, by counting the blocks that beat each one. That is quadratic,
// but has no branch to mispredict, and so is quicker for a short row.
void pick_by_rank(const float* scores, const bool* open, Index columns, int32_t* picks,
                  Index count) {
  alignas(Vec) float all[kShortRow];
  std::fill_n(all, padded(columns), -kInfinity);
  for (Index j = 0; j < columns; ++j) all[j] = open[j] ? as_finite(scores[j]) : -kInfinity;
  std::fill_n(picks, count, -1);
  for (Index first = 0; first < columns; first += kLanes) {
    Vec own = load(all + first);
    Ints rank{}, block = lane_numbers() + int32_t(first);
    for (int32_t j = 0; j < columns; ++j) {
      Ints ties = all[j] == own ? (j < block ? Ints{} + 1 : Ints{}) : Ints{};
      rank += all[j] > own ? Ints{} + 1 : ties;
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      if (rank[lane] < count && own[lane] > -kInfinity) picks[rank[lane]] = block[lane];
    }
  }
}

// Calls pick(row, its picks, their number) for each row of the call's output.
template <class Pick>
Plan for_each_row(const Call& call, Index columns, Pick pick) {
  int32_t* picks = call.outputs[0].as<int32_t>();
  Index rows = call.outputs[0].shape[0], count = call.outputs[0].shape[1];
  Index step = ceil_div(kCellsAtOnce, std::max<Index>(columns, 1));
  auto run = [=](Index task) {
    for (Index row = task * step; row < std::min((task + 1) * step, rows); ++row) {
      pick(row, picks + row * count, count);
    }
  };
  return {{picks ? ceil_div(rows, step) : 0, run}};
}

}  // namespace

Plan random_blocks(const Call& call) {
  const uint32_t* key = call.inputs[0].as<uint32_t>();
  const bool* open = call.inputs[1].as<bool>();
  Index columns = call.inputs[1].shape[1];
  return for_each_row(call, columns, [=](Index row, int32_t* picks, Index count) {
    Leaders leaders(picks, count);
    for (Index first = 0; first < columns; first += kDrawsAtOnce * kLanes) {
      Vec draws[kDrawsAtOnce], highest{};
      draw_uniform(key, uint32_t((row << 16) + first), draws);
      for (Vec some : draws) highest = max(highest, some);
      if (!leaders.admits_any(highest)) continue;
      for (Index j = first; j < std::min(first + kDrawsAtOnce * kLanes, columns); ++j) {
        float draw = draws[(j - first) / kLanes][j % kLanes];
        if (leaders.admits(draw) && open[row * columns + j]) leaders.insert(draw, j);
      }
    }
  });
}

Plan best_blocks(const Call& call) {
  const float* scores = call.inputs[1].as<float>();
  const bool* open = call.inputs[2].as<bool>();
  Index columns = call.inputs[1].shape[1];
  return for_each_row(call, columns, [=](Index row, int32_t* picks, Index count) {
    Index first = row * columns;
    // Where few are picked, most blocks are turned away at a glance.
    if (columns <= std::min(kShortRow, 64 + 8 * count)) {
      return pick_by_rank(scores + first, open + first, columns, picks, count);
    }
    Leaders leaders(picks, count);
    for (Index start = 0; start < columns; start += kLanes) {
      if (!leaders.admits_any(load_up_to(scores + first + start, columns - start))) continue;
      for (Index j = start; j < std::min(start + kLanes, columns); ++j) {
        float score = as_finite(scores[first + j]);
        if (leaders.admits(score) && open[first + j]) leaders.insert(score, j);
      }
    }
  });
}

}  // namespace bigbird
