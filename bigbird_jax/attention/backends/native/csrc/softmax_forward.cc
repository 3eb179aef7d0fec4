// Softmax attention over listed blocks: of a whole call, and of some rows for a selector.
#include "kernels.h"
#include "running_softmax.h"

namespace bigbird {

Plan softmax_forward(const Call& call) {
  Problem problem(call);
  BlockList list(problem);
  float* output = call.outputs[0].as<float>();
  Weights weights{call.outputs[1].as<float>(), call.outputs[2].as<float>()};
  Index size = problem.block_size, tiles = ceil_div(size, kTile);
  auto attend = [=](Index number, Index row, Index tile) {
    Index offset = tile * kTile, room = std::min(kTile, size - offset);
    Head head = problem.head(number);
    Span queries = tile_of(head.query_block(row), tile);
    Weights own = weights.from((number * problem.rows + row) * size + offset);
    own.clear(room);
    problem.zero_like_q(output, number,
                        {row * size + offset + queries.count, room - queries.count});
    if (!queries.count) return;
    RunningSoftmax softmax(head, queries, problem.like_q(output, number).from(queries.first));
    softmax.attend(list.columns(number, row));
    softmax.write_means(own);
  };
  // A global row is a long task, which many threads would wait for if it came last.
  Index heads = problem.batch * problem.heads, rows = problem.rows, globals = list.num_global();
  auto global_row = [=](Index task) {
    Index number = task / tiles / globals, row = list.global_row(number, task / tiles % globals);
    if (row >= 0) attend(number, row, task % tiles);
  };
  auto other_row = [=](Index task) {
    Index number = task / tiles / rows, row = task / tiles % rows;
    if (list.dense() || !list.sees_all(number, row)) attend(number, row, task % tiles);
  };
  return {{heads * globals * tiles, global_row}, {heads * rows * tiles, other_row}};
}

Plan softmax_observe(const Call& call) {
  Problem problem(call);
  Head head = problem.head(*problem.input(0).as<int32_t>());
  const int32_t *rows = problem.input(1).as<int32_t>(), *listed = problem.input(2).as<int32_t>();
  Matrix output{call.outputs[0].as<float>(), head.dim};
  Weights weights{call.outputs[1].as<float>(), call.outputs[2].as<float>()};
  Weights cells{call.outputs[3].as<float>(), call.outputs[4].as<float>()};
  Index size = head.block_size, tiles = ceil_div(size, kTile), slots = problem.input(2).shape[1];
  Index num_rows = problem.input(1).size();
  // Earlier sums, if there are any, are in the outputs already.
  bool continues = problem.input(3).size() > 0;
  auto run = [=](Index task) {
    Index i = task / tiles, offset = task % tiles * kTile, room = std::min(kTile, size - offset);
    Span queries = tile_of(head.query_block(rows[i]), task % tiles);
    Index first = i * size + offset;
    Weights own_cells = cells.from(i * slots * size + offset);
    if (!continues) weights.from(first).clear(room);
    for (Index slot = 0; slot < slots; ++slot) own_cells.from(slot * size).clear(room);
    zero_rows(output.from(first + queries.count), room - queries.count, head.dim);
    if (!queries.count) return;
    RunningSoftmax softmax(head, queries, output.from(first));
    Index following = slots && i + 1 < num_rows ? listed[(i + 1) * slots] : -1;
    softmax.attend({listed + i * slots, slots, following}, own_cells);
    softmax.merge_sums(weights.from(first));
  };
  return {{num_rows * tiles, run}};
}

}  // namespace bigbird
