#include "softmax.h"

namespace bigbird {
namespace {

void add_bias(const RelativeBias& bias, Span queries, Span keys, Matrix logits) {
  Index entry = bias.only_entry(queries, keys), last_key = keys.count - 1;
  if (entry >= 0 && bias.table[entry] == 0) return;
  // Place i holds the bias of the diagonal on which t - s = i - last_key.
  alignas(Vec) float diagonals[2 * kTile];
  if (entry >= 0) {
    std::fill_n(diagonals, kTile, bias.table[entry]);
  } else {
    for (Index i = 0; i < last_key + padded(queries.count); ++i) {
      diagonals[i] = bias.at(keys.first + last_key - queries.first - i);
    }
  }
  for (Index s = 0; s < keys.count; ++s) {
    const float* w = entry >= 0 ? diagonals : diagonals + last_key - s;
    for (Index t = 0; t < queries.count; t += kLanes) {
      store(logits[s] + t, load(logits[s] + t) + load(w + t));
    }
  }
}

void add_key_bias(const float* bias, Span queries, Span keys, Matrix logits) {
  for (Index s = 0; s < keys.count; ++s) {
    for (Index t = 0; t < queries.count; t += kLanes) {
      store(logits[s] + t, load(logits[s] + t) + bias[keys.first + s]);
    }
  }
}

void hide_later_keys(Span queries, Span keys, Matrix logits) {
  for (Index s = std::max<Index>(queries.first + 1 - keys.first, 0); s < keys.count; ++s) {
    for (Index t = 0; t < queries.count; t += kLanes) {
      Ints is_later = lane_numbers() < int32_t(keys.first + s - queries.first - t);
      store(logits[s] + t, is_later ? splat(-kInfinity) : load(logits[s] + t));
    }
  }
}

void hide_pairs(const Head& head, Span queries, Span keys, Matrix logits) {
  for (Index t = 0; t < queries.count; ++t) {
    const bool* sees = head.pairs + (queries.first + t) * head.pairs_stride + keys.first;
    if (!std::memchr(sees, 0, keys.count)) continue;
    for (Index s = 0; s < keys.count; ++s) logits[s][t] = sees[s] ? logits[s][t] : -kInfinity;
  }
}

}  // namespace

Queries::Queries(const Head& head, Span span)
    : span(span), rows(kTile, head.dim), lanes(padded(head.dim), kTile) {
  copy_rows(head.q.from(span.first), head.query_mask + span.first, span.count, head.dim, head.scale,
            rows);
  transpose(rows, span.count, head.dim, lanes);
}

void Keys::point_at(Span keys) {
  const bool* mask = head_.key_mask + keys.first;
  span = keys;
  k = head_.k.from(keys.first), v = head_.v.from(keys.first);
  all_real = !std::memchr(mask, 0, keys.count);
  if (all_real) return;
  // Even a weight of 0 would let a NaN in the padding through.
  copy_rows(k, mask, keys.count, head_.dim, 1, k_copy_);
  copy_rows(v, mask, keys.count, head_.dim, 1, v_copy_);
  k = k_copy_, v = v_copy_;
}

void compute_logits(const Head& head, const Queries& queries, const Keys& keys, Matrix logits,
                    Upcoming* upcoming) {
  Sizes sizes{keys.span.count, head.dim, queries.span.count};
  multiply(plain(keys.k), queries.lanes, logits, sizes, upcoming);
  add_bias(head.bias, queries.span, keys.span, logits);
  if (head.key_bias) add_key_bias(head.key_bias, queries.span, keys.span, logits);
  if (head.causal) hide_later_keys(queries.span, keys.span, logits);
  if (head.pairs) hide_pairs(head, queries.span, keys.span, logits);
  for (Index s = 0; !keys.all_real && s < keys.span.count; ++s) {
    if (!head.key_mask[keys.span.first + s]) std::fill_n(logits[s], kTile, -kInfinity);
  }
}

}  // namespace bigbird
