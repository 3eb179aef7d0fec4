// One head of one document: where its tokens lie, which are real, and what decides their logits.
#pragma once

#include "matrix.h"

namespace bigbird {

// Logits are kept in base 2, for which the GPU has an instruction.
constexpr float kLog2E = 1.4426950408889634f;
// The log-weight of no keys, as `EMPTY` in partial.py.
constexpr float kEmpty = -1e30f;

DEVICE int ceil_div(int x, int y) { return (x + y - 1) / y; }
DEVICE int smaller(int x, int y) { return x < y ? x : y; }

// `count` elements of this example's array. Every access to global memory goes through here.
template <class T>
DEVICE T* at(const Array& array, Index index, int count = 1) {
  expect(index >= 0 && (index + count) * Index(sizeof(T)) <= array.bytes, "index out of bounds");
  return reinterpret_cast<T*>(array.data + example() * array.stride) + index;
}

template <class T>
DEVICE T read(const Array& array, Index index) {
  return read_global(at<T>(array, index));
}

// Up to 64 tokens of one block.
struct Tile {
  int index = 0;  // Among the document's tiles.
  int first = 0;  // Its first token, counted from the document's start.
  Bits real = 0;  // If none is, the tile is skipped.

  DEVICE bool is_real(int row) const { return real >> row & 1; }
};

// One head's rows of a [B, length, heads, D].
struct Tokens {
  const Array& array;
  int document, length, heads, head, start;

  DEVICE Index offset(int token, int chunk) const {
    return ((Index(document) * length + token) * heads + head) * kHeadDim + 8 * chunk;
  }

  // Masked tokens arrive as zeros, so that not even a NaN there can reach a result.
  DEVICE void fetch(Address to, const Tile& tile) const {
    constexpr int kRowsAtOnce = kThreads / kChunksInRow;
    int chunk = thread() % kChunksInRow, row = thread() / kChunksInRow;
    if (chunk >= 2 * kSteps) return;
    Index index = offset(start + tile.first + row, chunk);
    Bits real = 8 * chunk < kHeadDim ? tile.real >> row : 0;
#pragma unroll
    for (int i = 0; i < kTile; i += kRowsAtOnce) {
      bool is_real = real >> i & 1;
      const short* from = at<short>(array, is_real ? index + Index(i) * heads * kHeadDim : 0, 8);
      copy_in(chunk_at(to, row + i, chunk), from, is_real);
    }
  }

  // Places past the end stand for the padding before the start, so all tiles cover every token.
  DEVICE void store(Address from, const Tile& tile, int block_size) const {
    int count = smaller(block_size - tile.first % block_size, length - tile.first);
    int chunk = thread() % kChunksInRow;
    if (8 * chunk >= kHeadDim) return;
#pragma unroll
    for (int i = 0; i < kTile; i += kThreads / kChunksInRow) {
      int row = i + thread() / kChunksInRow, token = start + tile.first + row;
      if (row >= count) break;
      Index index = offset(token < length ? token : token - length, chunk);
      copy_out(at<short>(array, index, 8), chunk_at(from, row, chunk));
    }
  }
};

DEVICE int tiles_in_block(const Arguments& a) { return ceil_div(a.block_size, kTile); }
DEVICE int num_rows(const Arguments& a) { return ceil_div(a.queries, a.block_size); }
DEVICE int num_columns(const Arguments& a) { return ceil_div(a.keys, a.block_size); }

struct Head {
  const Arguments& a;
  int number, document, index, start;

  DEVICE Head(const Arguments& a, int number)
      : a(a), number(number), document(number / a.heads), index(number % a.heads) {
    start = a.start.data ? read<int>(a.start, document) : 0;
  }

  DEVICE Tokens like_q(const Array& x) const {
    return {x, document, a.queries, a.heads, index, start};
  }

  DEVICE Tokens like_k(const Array& x) const {
    return {x, document, a.keys, a.key_heads, index / (a.heads / a.key_heads), start};
  }

  // Each query head has gradients of its own for the keys that it shares.
  DEVICE Tokens like_d_k(const Array& x) const {
    return {x, document, a.keys, a.heads, index, start};
  }

  // A block that is out of range has no real token.
  DEVICE Tile tile(const Array& bits, int blocks, int block, int within) const {
    if (block < 0 || block >= blocks) return {};
    int index = block * tiles_in_block(a) + within;
    Index place = 2 * (Index(document) * blocks * tiles_in_block(a) + index);
    Bits real = read<Word>(bits, place) | Bits(read<Word>(bits, place + 1)) << 32;
    return {index, block * a.block_size + within * kTile, real};
  }

  DEVICE Tile queries(int row, int within) const {
    return tile(a.query_bits, num_rows(a), row, within);
  }

  DEVICE Tile keys(int column, int within) const {
    return tile(a.key_bits, num_columns(a), column, within);
  }

  // The place of a tile of queries in a [P, tiles].
  DEVICE Index place(const Tile& queries) const {
    return Index(number) * num_rows(a) * tiles_in_block(a) + queries.index;
  }

  DEVICE bool connects(const Tile& queries, const Tile& keys) const {
    return queries.real && keys.real && !(a.causal && keys.first >= queries.first + kTile);
  }

  DEVICE int global_row(int slot) const {
    return read<int>(a.global_rows, Index(document) * a.num_global + slot);
  }

  // The first slot among the global rows that holds this row, or -1.
  DEVICE int global_slot(int row) const {
    for (int slot = 0; slot < a.num_global; ++slot) {
      if (global_row(slot) == row) return slot;
    }
    return -1;
  }

  // The row in this slot, or -1 if an earlier slot holds it too.
  DEVICE int distinct_global_row(int slot) const {
    int row = global_row(slot);
    return global_slot(row) == slot ? row : -1;
  }

  // The place in the bias table for a key that lies `distance` tokens after the query.
  DEVICE Index bias_entry(int distance) const {
    int clipped = distance < -a.reach ? -a.reach : smaller(distance, a.reach);
    return Index(index) * (2 * a.reach + 1) + a.reach + clipped;
  }

  // Whether the pairs of two tiles, `ahead` tokens apart, need several entries of the table.
  DEVICE bool bias_varies(int ahead) const {
    return a.reach > 0 && ahead + kTile - 1 > -a.reach && ahead - (kTile - 1) < a.reach;
  }

  // Turns dot products into logits, which are -infinity where the query cannot see the key. The
  // scores' rows are the queries, or the keys if `kKeysFirst`.
  template <bool kKeysFirst>
  DEVICE void to_logits(Scores& scores, const Tile& queries, const Tile& keys) const {
    auto query = [](int i) { return kKeysFirst ? column_of(i) : row_of(i); };
    auto key = [](int i) { return kKeysFirst ? row_of(i) : column_of(i); };
    int ahead = keys.first - queries.first;
    float scale = a.scale * kLog2E;
    if (bias_varies(ahead)) {
#pragma unroll
      for (int i = 0; i < Scores::kSize; ++i) {
        float bias = read<float>(a.bias, bias_entry(ahead + key(i) - query(i)));
        scores[i] = scores[i] * scale + bias * kLog2E;
      }
    } else {
      float bias = a.bias.data ? read<float>(a.bias, bias_entry(ahead)) * kLog2E : 0;
#pragma unroll
      for (int i = 0; i < Scores::kSize; ++i) scores[i] = scores[i] * scale + bias;
    }

    bool has_future = a.causal && ahead > 1 - kTile;
    if (!has_future && !a.pairs.data && !~(queries.real & keys.real)) return;
    // Few tiles come here, so this is a loop, which leaves the registers to the others.
    Word hidden = 0;
#pragma unroll 1
    for (int i = 0; i < Scores::kSize; ++i) {
      bool sees = queries.is_real(query(i)) && keys.is_real(key(i));
      sees &= !(has_future && ahead + key(i) > query(i));
      if (sees && a.pairs.data) sees = allows(queries.first + query(i), keys.first + key(i));
      hidden |= Word(!sees) << i;
    }
#pragma unroll
    for (int i = 0; i < Scores::kSize; ++i) {
      if (hidden >> i & 1) scores[i] = -infinity();
    }
  }

  DEVICE bool allows(int query, int key) const {
    Index matrix = a.pairs_batch > 1 ? Index(document) * a.pairs_heads : 0;
    matrix += a.pairs_heads > 1 ? index : 0;
    return read<unsigned char>(a.pairs,
                               (matrix * a.queries + start + query) * a.keys + start + key);
  }
};

}  // namespace bigbird
