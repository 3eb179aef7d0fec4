// Tiles of softmax attention, which the forward and the backward pass share.
//
// A tile of logits is keys x queries, with the queries along the vector lanes. Keys and values are
// then read where they lie, one number at a time, and no maximum or sum crosses lanes.
#pragma once

#include "problem.h"

namespace bigbird {

// The most queries, and the most keys, in one tile. A larger block is several tiles.
constexpr Index kTile = 64;

// The i-th tile of a block. It is empty if the block ends before it.
inline Span tile_of(Span block, Index i) {
  Index skipped = std::min(i * kTile, block.count);
  return {block.first + skipped, std::min(kTile, block.count - skipped)};
}

// The queries that this thread will probably be given next.
inline Span tile_after(const Head& head, Span queries) {
  return {queries.end(), std::min(queries.count, head.queries - queries.end())};
}

// Whether the tile needs no work, because a side is empty or all its keys come later.
inline bool is_hidden(const Head& head, Span queries, Span keys) {
  return !queries.count || !keys.count || (head.causal && keys.first >= queries.end());
}

// Some queries, scaled, and 0 where they are masked.
struct Queries {
  Queries(const Head& head, Span span);

  Span span;
  Scratch rows, lanes;  // [queries, dim], and its transpose.
};

// Some keys and values: in place, unless a masked one must be replaced by 0.
class Keys {
 public:
  explicit Keys(const Head& head)
      : head_(head), k_copy_(kTile, head.dim), v_copy_(kTile, head.dim) {}

  void point_at(Span keys);

  Span span{};
  Matrix k, v;
  bool all_real = true;

 private:
  const Head& head_;
  Scratch k_copy_, v_copy_;
};

// q . k + w, and -infinity for each pair that is hidden.
void compute_logits(const Head& head, const Queries& queries, const Keys& keys, Matrix logits,
                    Upcoming* upcoming);

// Calls visit(slot, keys, next) for each tile of keys that these queries see, in order. `next` is
// a guess at the tile after it, for the cache; after the last slot, it is in `columns.following`.
template <class Visit>
void for_each_key_tile(const Head& head, Span queries, Columns columns, Visit visit) {
  for (Index slot = 0; slot < columns.slots; ++slot) {
    Span block = head.key_block(columns[slot]);
    for (Index i = 0; i * kTile < block.count; ++i) {
      Span keys = tile_of(block, i), next = tile_of(block, i + 1);
      if (is_hidden(head, queries, keys)) continue;
      if (!next.count) next = tile_of(head.block(columns.after(slot), head.keys), 0);
      visit(slot, keys, next);
    }
  }
}

}  // namespace bigbird
