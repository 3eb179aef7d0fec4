// A linear layer whose weights are packed.
#include <algorithm>

#include "kernels.h"
#include "packed.h"

namespace bigbird {
namespace {

// So many rows stay in a core's cache while all the weights pass by.
constexpr Index kRowsAtOnce = 96;
// With few rows the threads share out the weights, in parts of about these sizes.
constexpr Index kLeastBytes = 32 << 10, kMostBytes = 1 << 20;

}  // namespace

Plan packed_product(const Call& call) {
  const bool* is_wanted = call.inputs[0].as<bool>();
  const Index rows = call.inputs[1].shape[0], depth = call.inputs[1].shape[1];
  const Matrix x{call.inputs[1].as<float>(), depth};
  const Panels panels(call.inputs[2], call.inputs[3]);
  const Matrix y{call.outputs[0].as<float>(), call.outputs[0].shape[1]};

  const Index count = call.inputs[2].shape[0], bytes = count * panels[0].bytes();
  const Index groups = ceil_div(rows, kRowsAtOnce);
  Index parts = call.threads * ceil_div(bytes, call.threads * kMostBytes);
  parts = groups >= 4 * call.threads ? 1 : std::min({parts, count, ceil_div(bytes, kLeastBytes)});

  auto task = [=](Index number) {
    Index first_row = number / parts * kRowsAtOnce, part = number % parts;
    Index end_row = std::min(rows, first_row + kRowsAtOnce), width = panels[0].width;
    Index first = part * count / parts, end = (part + 1) * count / parts;
    Rows wanted(end_row - first_row, panels[0]);
    for (Index row = first_row; row < end_row; ++row) {
      if (!is_wanted || is_wanted[row]) {
        wanted.add(x[row], depth, y[row]);
      } else {
        std::fill(y[row] + first * width, y[row] + end * width, 0.f);
      }
    }
    for (Index i = first; i < end; ++i) {
      wanted.multiply(panels[i], i * width, false, i + 1 < end ? panels[i + 1].data : nullptr);
    }
  };
  return {{groups * parts, task}};
}

}  // namespace bigbird
