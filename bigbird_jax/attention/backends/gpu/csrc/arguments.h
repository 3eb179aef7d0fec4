// What every kernel is given. The launcher fills it in, in the order of the names in launch.py.
//
// B batch, T queries, S keys, H heads, D head size, P = B * H, N blocks, M slots, G global rows.
// A block is cut into tiles of 64 tokens, counted from the document's start.
#pragma once

namespace bigbird {

// NVRTC has no standard headers.
using Index = long long;
using Word = unsigned;
using Bits = unsigned long long;

constexpr int kThreads = 128;

struct Array {
  char* data;    // Null if the array was left out.
  Index stride;  // The bytes between two examples of `jax.vmap`; 0 if they share the array.
  Index bytes;   // Of one example.
};

struct Arguments {
  Array q, k, v;               // [B, T or S, heads, D] in 16 bits.
  Array query_bits, key_bits;  // [B, tiles, 2]: a bit for each real token.
  Array pairs;                 // [B or 1, H or 1, T, S]
  Array start;                 // [B]
  Array bias;                  // [H, 2 * reach + 1]
  Array columns;               // [P, N, M]. Without it, every row reads every block.
  Array global_rows;           // [B, G]
  Array cell_rows;             // [P, N * M]: the cells of the list, sorted by column.
  Array cell_columns;          // [P, N * M]
  Array first_cells;           // [P, N + 1]: where each column begins among them.
  Array head, rows;            // [] and [R], for `block_weights`.
  Array d_output;              // As q.
  Array statistics;            // [P, tiles, 2, 64]: see backward.h.
  Array parts;                 // [jobs, floats, threads]: the registers of jobs that ran ahead.
  Array output, log_weight;    // As q, and [P, tiles, 64].
  Array d_q, d_k, d_v;         // [B, T or S, H, D]
  Array d_bias;                // As the bias. It must start at zero.

  int heads, key_heads, queries, keys, block_size, causal, reach;
  int pairs_batch, pairs_heads;
  int slots, num_global;
  int part_size;   // The blocks in one part of a long row or column.
  int parts_only;  // Whether this launch computes those parts, or else everything from them.
  float scale;
};

}  // namespace bigbird
