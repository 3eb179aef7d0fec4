// ../device.h for a CPU, so that the kernels' own source can be tested without a GPU.
#pragma once

#include <cmath>
#include <cstdint>

#include "../arguments.h"

#define DEVICE inline
#define KERNEL(name, blocks_at_once)                              \
  void name(const Arguments& a);                                  \
  const bool name##_is_listed = bigbird::add_kernel(#name, name); \
  void name(const Arguments& a)

namespace bigbird {

using Address = Word;
using Kernel = void (*)(const Arguments&);

bool add_kernel(const char* name, Kernel kernel);

// Ends the launch with this error.
[[noreturn]] void fail(const char* message);

inline void expect(bool holds, const char* message) {
  if (!holds) fail(message);
}

inline void expect_aligned(const void* pointer, uintptr_t bytes) {
  expect(reinterpret_cast<uintptr_t>(pointer) % bytes == 0, "misaligned global address");
}

int thread();
int job();
int example();

void barrier();
Word ballot(bool vote);
Word from_lane(Word x, int lane);
float from_partner(float x, int flip);
inline int lowest_bit(Word x) { return __builtin_ffs(x) - 1; }

inline float infinity() { return INFINITY; }
inline float larger(float x, float y) { return std::fmax(x, y); }
inline float log_2(float x) { return std::log2(x); }
// As on a GPU, a result too small for a normal float is 0.
inline float exp_2(float x) { return x < -126 ? 0 : std::exp2(x); }
Word pack(float low, float high);

template <class T>
T read_global(const T* from) {
  expect_aligned(from, sizeof(T));
  return *from;
}

inline void add_atomically(float* to, float x) { *to += x; }

Address shared_memory();
void write_shared(Address to, Word x);
void write_shared(Address to, float x, float y);
float read_shared(Address from);
void read_shared(Address from, float (&x)[2]);
void copy_in(Address to, const void* from, bool real);
void finish_copies();
void copy_out(void* to, Address from);

void load_matrices(Word (&x)[4], Address row);
void load_matrices_transposed(Word (&x)[4], Address row);
void multiply_add(float (&c)[4], const Word (&a)[4], Word b0, Word b1);

}  // namespace bigbird
