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

// The best blocks offered so far, best first. Ties go to the one offered earlier.
class Leaders {
 public:
  Leaders(int32_t* picks, Index count) : picks_(picks), scores_(count, -kInfinity) {
    std::fill_n(picks, count, -1);
  }

  bool admits(float score) const { return score > scores_.back(); }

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

// The 20 rounds of Threefry-2x32 (Salmon et al. 2011), which is JAX's generator, on (x, y).
inline void threefry(Words key_a, Words key_b, Words& x, Words& y) {
  constexpr int kRotations[] = {13, 15, 26, 6, 17, 29, 16, 24};
  const Words keys[] = {key_a, key_b, key_a ^ key_b ^ 0x1BD11BDAu};
  x += keys[0], y += keys[1];
#pragma GCC unroll 20
  for (uint32_t round = 1; round <= 20; ++round) {
    int turn = kRotations[(round - 1) % 8];
    x += y;
    y = (y << turn | y >> (32 - turn)) ^ x;
    if (round % 4 == 0) x += keys[round / 4 % 3], y += keys[(round / 4 + 1) % 3] + round / 4;
  }
}

// 2^23 times jax.random.uniform(jax.random.fold_in(key, number)), for a vector of numbers.
inline Vec uniform(const uint32_t* key, Words numbers) {
  Words key_a{}, key_b = numbers, x{}, y{};
  threefry(Words{} + key[0], Words{} + key[1], key_a, key_b);
  threefry(key_a, key_b, x, y);
  return __builtin_convertvector((Ints)((x ^ y) >> 9), Vec);
}

// Calls pick(row, leaders) for each row of the call's output.
template <class Pick>
Plan for_each_row(const Call& call, Index columns, Pick pick) {
  int32_t* picks = call.outputs[0].as<int32_t>();
  Index rows = call.outputs[0].shape[0], count = call.outputs[0].shape[1];
  Index step = ceil_div(kCellsAtOnce, std::max<Index>(columns, 1));
  auto run = [=](Index task) {
    for (Index row = task * step; row < std::min((task + 1) * step, rows); ++row) {
      Leaders leaders(picks + row * count, count);
      pick(row, leaders);
    }
  };
  return {{picks ? ceil_div(rows, step) : 0, run}};
}

}  // namespace

Plan random_blocks(const Call& call) {
  const uint32_t* key = call.inputs[0].as<uint32_t>();
  const bool* open = call.inputs[1].as<bool>();
  Index columns = call.inputs[1].shape[1];
  return for_each_row(call, columns, [=](Index row, Leaders& leaders) {
    std::vector<float> draws(padded(columns));
    // Unrolled, since each round of one vector waits for the round before.
#pragma GCC unroll 4
    for (Index j = 0; j < columns; j += kLanes) {
      store(&draws[j], uniform(key, (Words)lane_numbers() + uint32_t((row << 16) + j)));
    }
    for (Index j = 0; j < columns; ++j) {
      if (leaders.admits(draws[j]) && open[row * columns + j]) leaders.insert(draws[j], j);
    }
  });
}

Plan best_blocks(const Call& call) {
  const float* scores = call.inputs[1].as<float>();
  const bool* open = call.inputs[2].as<bool>();
  Index columns = call.inputs[1].shape[1];
  return for_each_row(call, columns, [=](Index row, Leaders& leaders) {
    for (Index j = 0, cell = row * columns; j < columns; ++j, ++cell) {
      // As jnp.nan_to_num, so that an open block never loses its place to an empty slot.
      float score = std::isnan(scores[cell]) ? 0 : std::clamp(scores[cell], -FLT_MAX, FLT_MAX);
      if (leaders.admits(score) && open[cell]) leaders.insert(score, j);
    }
  });
}

}  // namespace bigbird
