// The arguments that all the attention kernels share, as `Problem` and `BlockList` are in Python.
#pragma once

#include <algorithm>
#include <vector>

#include "matrix.h"

namespace bigbird {

// Some consecutive tokens.
struct Span {
  Index first, count;

  Index end() const { return first + count; }
};

// The span, without the masked tokens at its end.
inline Span trimmed(Span span, const bool* mask) {
  while (span.count > 0 && !mask[span.end() - 1]) --span.count;
  return span;
}

// One head's w_ts = table[reach + clip(s - t, -reach, reach)]. With no bias the table is one 0.
struct RelativeBias {
  const float* table;
  Index reach;

  Index entry(Index distance) const { return reach + std::clamp(distance, -reach, reach); }

  float at(Index distance) const { return table[entry(distance)]; }

  // The one entry that serves all these pairs, or -1 if they need several.
  Index only_entry(Span queries, Span keys) const {
    Index first = entry(keys.first - (queries.end() - 1));
    return first == entry(keys.end() - 1 - queries.first) ? first : -1;
  }
};

// One head of one document. Tokens are counted from the document's start.
struct Head {
  Matrix q, k, v;
  const bool *query_mask, *key_mask;
  const bool* pairs;  // Whether query t may see key s, at t * pairs_stride + s; or null.
  Index pairs_stride;
  RelativeBias bias;
  Index queries, keys, dim, block_size;
  float scale;
  bool causal;
  const float* key_bias = nullptr;  // Added to every query's logit for each key; or null.

  // A block's tokens, up to its last real one. It is empty if there is no such block.
  Span query_block(Index i) const { return trimmed(block(i, queries), query_mask); }
  Span key_block(Index j) const { return trimmed(block(j, keys), key_mask); }

  Span block(Index number, Index length) const {
    Index first = number < 0 ? length : std::min(number * block_size, length);
    return {first, std::min(block_size, length - first)};
  }
};

// A call's first `kInputs` inputs. Head number n is head n % heads of document n / heads.
class Problem {
 public:
  static constexpr int kInputs = 10;

  explicit Problem(const Call& call);

  Head head(Index number) const;

  // A head's rows in an array shaped as q or as k, from the document's start.
  Matrix like_q(float* array, Index number) const;
  Matrix like_k(float* array, Index number) const;

  // Zeroes such rows at these places, which are counted from the document's start. Places past
  // the array's end stand for the padding before that start.
  void zero_like_q(float* array, Index number, Span places) const;
  void zero_like_k(float* array, Index number, Span places) const;

  // The call's own inputs, after the shared ones.
  const Array& input(int i) const { return inputs_[kInputs + i]; }

  Index batch, heads, key_heads, queries, keys, dim, block_size, rows, columns, bias_size;

 private:
  Index start(Index number) const;
  void zero(Matrix from_start, Index start, Index length, Span places) const;

  std::vector<Array> inputs_;
};

// The key blocks of one row. A slot that is out of range gives an empty `Head::key_block`.
struct Columns {
  const int32_t* listed;  // Null for every block in turn.
  Index slots;
  Index following = -1;  // The next row's first block, if that is worth fetching early.

  Index operator[](Index slot) const { return listed ? listed[slot] : slot; }

  // The block in the next slot that is not empty.
  Index after(Index slot) const {
    while (++slot < slots) {
      if ((*this)[slot] >= 0) return (*this)[slot];
    }
    return following;
  }
};

// Which key blocks each row reads. It is given by the call's first `kInputs` own inputs.
class BlockList {
 public:
  static constexpr int kInputs = 3;

  explicit BlockList(const Problem& problem);

  bool sees_all(Index number, Index row) const {
    const int32_t* global = global_rows_ + number / heads_ * num_global_;
    return dense_ || std::find(global, global + num_global_, row) != global + num_global_;
  }

  Columns columns(Index number, Index row) const {
    if (sees_all(number, row)) return {nullptr, columns_};
    return {listed_ + (number * rows_ + row) * slots_, slots_};
  }

  // For each key block, the rows that list it, in order, and as often as they do. The rows that
  // see all are among them only if asked for.
  std::vector<std::vector<int32_t>> readers(Index number, bool with_global_rows) const;

  // The row in this slot of the global ones, or -1 if it is out of range or was in an earlier slot.
  Index global_row(Index number, Index slot) const {
    const int32_t* global = global_rows_ + number / heads_ * num_global_;
    bool is_new = std::find(global, global + slot, global[slot]) == global + slot;
    return is_new && global[slot] >= 0 && global[slot] < rows_ ? global[slot] : -1;
  }

  Index num_global() const { return num_global_; }
  bool dense() const { return dense_; }

 private:
  bool dense_;
  const int32_t *listed_, *global_rows_;
  Index heads_, rows_, columns_, slots_, num_global_;
};

// The gradient of the bias, in parts that tasks fill apart and that are then added in fixed order.
class BiasGradient {
 public:
  // `total` is [heads, bias_size], or null if there is no bias.
  BiasGradient(const Problem& problem, Index parts_per_head, float* total);

  // Null if there is no bias.
  float* part(Index number, Index i) {
    return total_ ? &parts_[(number * parts_per_head_ + i) * size_] : nullptr;
  }

  void add_up(Index head);

 private:
  Index batch_, heads_, size_, parts_per_head_;
  float* total_;
  std::vector<float> parts_;
};

// Adds `tile`, which is keys x queries with 0 in its spare lanes, to the entries of a bias table.
void add_to_bias(Matrix tile, const RelativeBias& bias, Span queries, Span keys, float* gradient);

}  // namespace bigbird
