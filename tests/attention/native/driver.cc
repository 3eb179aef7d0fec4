// Runs one kernel outside XLA, so that tests can choose its compiler, sanitizers, processor and
// threads. Usage: driver KERNEL THREADS. Standard input has the inputs and then the outputs, each
// list as its length and its arrays; an array is its item size, rank, shape and bytes. The outputs'
// bytes go to standard output.
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <thread>
#include <vector>

#include "schedule.h"

using bigbird::Array;
using bigbird::Index;

static void read_bytes(void* to, size_t count) {
  if (std::fread(to, 1, count, stdin) != count) std::abort();
}

static Index read_number() {
  Index number;
  read_bytes(&number, sizeof number);
  return number;
}

// Each array has memory of exactly its own size, so that a sanitizer sees any step outside it.
static std::vector<Array> read_arrays(std::vector<std::unique_ptr<char[]>>& memory) {
  std::vector<Array> arrays(read_number());
  for (Array& array : arrays) {
    array.item_size = read_number();
    array.shape.resize(read_number());
    for (Index& size : array.shape) size = read_number();
    array.data = memory.emplace_back(new char[array.size() * array.item_size]).get();
    read_bytes(array.data, array.size() * array.item_size);
  }
  return arrays;
}

int main(int, char** arguments) {
  std::vector<std::unique_ptr<char[]>> memory;
  bigbird::Call call{read_arrays(memory), read_arrays(memory), std::atoi(arguments[2])};
  std::vector<std::thread> threads;
  std::string error = "The kernel never finished.";
  bigbird::start(
      arguments[1], call, [&](std::function<void()> work) { threads.emplace_back(work); },
      [&](const std::string& message) { error = message; });
  for (std::thread& thread : threads) thread.join();
  for (const Array& x : call.outputs) std::fwrite(x.data, x.item_size, x.size(), stdout);
  std::fputs(error.c_str(), stderr);
  return !error.empty();
}
