// What every kernel is given, and what it hands back: arrays in, a plan of tasks out.
#pragma once

#include <sys/mman.h>

#include <cstdint>
#include <functional>
#include <string_view>
#include <vector>

namespace bigbird {

using Index = int64_t;

// A contiguous array that someone else owns.
struct Array {
  char* data;
  Index item_size;
  std::vector<Index> shape;

  Index size() const {
    Index count = 1;
    for (Index n : shape) count *= n;
    return count;
  }

  // An array with no elements stands for an argument that was left out, and gives null.
  template <class T>
  T* as() const {
    return size() ? reinterpret_cast<T*>(data) : nullptr;
  }
};

// The first input always has one axis. Any more are axes of `jax.vmap`, which every array then has.
struct Call {
  std::vector<Array> inputs, outputs;
  Index threads;
};

// Tasks that may run in any order, or all at once. No two write to the same place.
struct Phase {
  Index tasks;
  std::function<void(Index)> run;
};

// Each phase starts when the one before it has ended.
using Plan = std::vector<Phase>;
using Kernel = Plan (*)(const Call&);

// Throws if there is none of this name.
Kernel find_kernel(std::string_view name);

// Tells Linux to back this memory with huge pages, if it is large, as NumPy does. Touching fresh
// memory otherwise costs a fault for every 4 kB.
inline void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] Index bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  uintptr_t first = (uintptr_t(data) + kHugePage - 1) / kHugePage * kHugePage;
  uintptr_t end = (uintptr_t(data) + bytes) / kHugePage * kHugePage;
  if (first + kHugePage < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

inline Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

// The share of their time that `threads` threads are busy with `tasks` tasks of equal size.
inline double utilisation(Index tasks, Index threads) {
  return tasks ? double(tasks) / double(ceil_div(tasks, threads) * threads) : 1;
}

}  // namespace bigbird
