// Runs the kernels on a CPU, behind the few calls of CUDA's driver that the
// launcher makes. Each GPU thread is a fibre, which runs until it needs its warp or its block.

// The fortified longjmp refuses to change stacks.
#undef _FORTIFY_SOURCE

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <map>
#include <memory>
#include <mutex>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "device.h"
#include "fragments.h"
#include "shared.h"

#include "../attention.cu"

namespace bigbird {
namespace {

constexpr int kLanes = 32, kStackBytes = 64 << 10;
// The limit without opting in, and the lowest of any GPU from Ampere on.
constexpr unsigned kDefaultSharedBytes = 48 << 10, kMostSharedBytes = 99 << 10;

struct Fibre;
// An instruction that a warp's lanes carry out together. It is given the first of them.
using Instruction = void (*)(Fibre*);

struct Fibre {
  jmp_buf place;
  std::unique_ptr<char[]> stack;
  Instruction waits_for;
  Word words[6];  // The instruction's operands, and then its results.
  float sums[4];
  std::vector<Address> copies;
};

struct Function {
  Kernel kernel;
  unsigned shared_limit = kDefaultSharedBytes;
};

std::map<std::string, Function>& functions() {
  static std::map<std::string, Function> all;
  return all;
}

// One launch runs at a time.
std::mutex mutex;
Fibre fibres[kThreads], *running;
jmp_buf scheduler, failure;
SharedMemory shared;
Kernel current_kernel;
const Arguments* current_arguments;
int current_job, current_example;
thread_local const char* error;
thread_local int context_depth;

void at_barrier(Fibre*) { shared.pass_barrier(); }
void at_end(Fibre*) {}

[[gnu::noinline]] void wait_for(Instruction instruction) {
  running->waits_for = instruction;
  if (!_setjmp(running->place)) _longjmp(scheduler, 1);
}

[[gnu::noinline]] void resume(Fibre& fibre) {
  running = &fibre;
  if (!_setjmp(scheduler)) _longjmp(fibre.place, 1);
}

void fibre_main() {
  for (;;) {
    wait_for(at_end);
    current_kernel(*current_arguments);
    expect(running->copies.empty(), "a thread ended with a copy in flight");
  }
}

// Only the first switch uses ucontext, which makes a system call each time.
[[gnu::noinline]] void start(Fibre& fibre) {
  ucontext_t context;
  getcontext(&context);
  if (!fibre.stack) fibre.stack.reset(new char[kStackBytes]);
  context.uc_stack = {fibre.stack.get(), 0, kStackBytes};
  makecontext(&context, fibre_main, 0);
  fibre.copies.clear();
  running = &fibre;
  if (!_setjmp(scheduler)) setcontext(&context);
}

void expect_together(const Fibre* first, int count, const char* message) {
  for (const Fibre* fibre = first; fibre < first + count; ++fibre) {
    expect(fibre->waits_for == first->waits_for, message);
  }
}

// Up to the next barrier, or the end.
void run_warp(Fibre* lanes) {
  for (;;) {
    for (int lane = 0; lane < kLanes; ++lane) resume(lanes[lane]);
    expect_together(lanes, kLanes, "a warp's lanes reached different instructions");
    if (lanes->waits_for == at_barrier || lanes->waits_for == at_end) return;
    lanes->waits_for(lanes);
  }
}

void run_job(std::minstd_rand& random) {
  int warps[kThreads / kLanes];
  std::iota(std::begin(warps), std::end(warps), 0);
  do {
    std::shuffle(std::begin(warps), std::end(warps), random);
    for (int warp : warps) run_warp(fibres + warp * kLanes);
    expect_together(fibres, kThreads, "only some warps reached a barrier");
    fibres->waits_for(fibres);
  } while (fibres->waits_for != at_end);
}

// Whether it succeeded. A GPU promises no order of jobs, so they are shuffled.
bool run_grid(unsigned jobs, unsigned examples, unsigned shared_bytes) {
  static std::vector<Index> order;
  if (_setjmp(failure)) return false;
  std::minstd_rand random(jobs);
  order.resize(Index(jobs) * examples);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), random);
  for (Fibre& fibre : fibres) start(fibre);
  for (Index i : order) {
    current_job = i % jobs;
    current_example = i / jobs;
    shared.reset(shared_bytes);
    run_job(random);
  }
  return true;
}

void vote(Fibre* lanes) {
  Word votes = 0;
  for (int lane = 0; lane < kLanes; ++lane) votes |= lanes[lane].words[0] << lane;
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane].words[0] = votes;
}

void shuffle(Fibre* lanes) {
  for (int lane = 0; lane < kLanes; ++lane) {
    expect(lanes[lane].words[1] < kLanes, "no such lane");
    lanes[lane].words[2] = lanes[lanes[lane].words[1]].words[0];
  }
}

template <bool kTransposed>
void ldmatrix(Fibre* lanes) {
  uint16_t rows[kLanes][8];
  Word banks = 0;
  for (int lane = 0; lane < kLanes; ++lane) {
    shared.read(rows[lane], lanes[lane].words[0], 16, SharedMemory::kSeveral);
    banks |= 1u << (lane / 8 * 8 + lanes[lane].words[0] / 16 % 8);
  }
  // This would only be slow, but no other test can see it.
  expect(banks == ~0u, "bank conflict in ldmatrix");
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 8; i += 2) {
      Place low = place_in_loaded(lane, i, kTransposed);
      Place high = place_in_loaded(lane, i + 1, kTransposed);
      lanes[lane].words[i / 2] = rows[low.row][low.column] | Word(rows[high.row][high.column])
                                                                 << 16;
    }
  }
}

void mma(Fibre* lanes) {
  float a[16][16], b[16][8], c[16][8] = {};
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 12; ++i) {
      float x = widen(lanes[lane].words[i / 2] >> i % 2 * 16);
      Place place = i < 8 ? place_in_a(lane, i) : place_in_b(lane, i - 8);
      (i < 8 ? a[place.row] : b[place.row])[place.column] = x;
    }
  }
  for (int m = 0; m < 16; ++m) {
    for (int k = 0; k < 16; ++k) {
      for (int n = 0; n < 8; ++n) c[m][n] += a[m][k] * b[k][n];
    }
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 4; ++i) {
      Place place = place_in_c(lane, i);
      lanes[lane].sums[i] += c[place.row][place.column];
    }
  }
}

void load_with(Instruction instruction, Word (&x)[4], Address row) {
  running->words[0] = row;
  wait_for(instruction);
  std::copy_n(running->words, 4, x);
}

// A driver's status.
int refuse(const char* message) {
  error = message;
  return 1;
}

}  // namespace

bool add_kernel(const char* name, Kernel kernel) {
  return functions().emplace(name, Function{kernel}).second;
}

void fail(const char* message) {
  error = message;
  _longjmp(failure, 1);
}

int thread() { return running - fibres; }
int job() { return current_job; }
int example() { return current_example; }

void barrier() { wait_for(at_barrier); }

Word ballot(bool yes) {
  running->words[0] = yes;
  wait_for(vote);
  return running->words[0];
}

Word from_lane(Word x, int lane) {
  running->words[0] = x;
  running->words[1] = lane;
  wait_for(shuffle);
  return running->words[2];
}

float from_partner(float x, int flip) {
  return same_bits<float>(from_lane(same_bits<Word>(x), thread() % kLanes ^ flip));
}

Word pack(float low, float high) { return narrow(low) | Word(narrow(high)) << 16; }

Address shared_memory() { return SharedMemory::kStart; }

void write_shared(Address to, Word x) { shared.write(to, &x, 4, thread()); }

void write_shared(Address to, float x, float y) {
  float both[] = {x, y};
  shared.write(to, both, 8, thread());
}

float read_shared(Address from) {
  float x;
  shared.read(&x, from, 4, thread());
  return x;
}

void read_shared(Address from, float (&x)[2]) { shared.read(x, from, 8, thread()); }

void copy_in(Address to, const void* from, bool real) {
  constexpr char kZeros[16] = {};
  expect_aligned(from, 16);
  shared.start_copy(to, real ? from : kZeros, thread());
  running->copies.push_back(to);
}

void finish_copies() {
  for (Address to : running->copies) shared.finish_copy(to, thread());
  running->copies.clear();
}

void copy_out(void* to, Address from) {
  expect_aligned(to, 16);
  shared.read(to, from, 16, thread());
}

void load_matrices(Word (&x)[4], Address row) { load_with(ldmatrix<false>, x, row); }
void load_matrices_transposed(Word (&x)[4], Address row) { load_with(ldmatrix<true>, x, row); }

void multiply_add(float (&c)[4], const Word (&a)[4], Word b0, Word b1) {
  std::copy_n(a, 4, running->words);
  running->words[4] = b0;
  running->words[5] = b1;
  std::copy_n(c, 4, running->sums);
  wait_for(mma);
  std::copy_n(running->sums, 4, c);
}

#pragma GCC visibility push(default)
extern "C" {

int cuGetErrorString(int, const char** text) {
  *text = error;
  return 0;
}

int cuStreamGetCtx(void*, void** context) {
  *context = &mutex;
  return 0;
}

int cuCtxPushCurrent_v2(void*) {
  ++context_depth;
  return 0;
}

int cuCtxPopCurrent_v2(void**) {
  --context_depth;
  return 0;
}

int cuModuleLoadData(void** module, const void*) {
  *module = &functions();
  return context_depth ? 0 : refuse("no current context");
}

int cuModuleGetFunction(void** function, void*, const char* name) {
  if (!functions().count(name)) return refuse("no such kernel");
  *function = &functions().at(name);
  return 0;
}

int cuFuncSetAttribute(void* function, int attribute, int bytes) {
  if (attribute != 8 || unsigned(bytes) > kMostSharedBytes) return refuse("too much shared memory");
  static_cast<Function*>(function)->shared_limit = bytes;
  return 0;
}

int cuMemsetD8Async(unsigned long long to, unsigned char value, size_t bytes, void*) {
  std::memset(reinterpret_cast<void*>(to), value, bytes);
  return context_depth ? 0 : refuse("no current context");
}

int cuLaunchKernel(void* handle, unsigned x, unsigned y, unsigned z, unsigned threads_x,
                   unsigned threads_y, unsigned threads_z, unsigned shared_bytes, void*,
                   void** arguments, void**) {
  const Function& function = *static_cast<Function*>(handle);
  if (!context_depth) return refuse("no current context");
  if (x < 1 || x >> 31 || y < 1 || y > 65535 || z != 1) return refuse("impossible grid");
  if (threads_x != kThreads || threads_y * threads_z != 1) return refuse("wrong number of threads");
  if (shared_bytes > function.shared_limit) return refuse("shared memory was not asked for");
  std::lock_guard lock(mutex);
  current_kernel = function.kernel;
  current_arguments = static_cast<const Arguments*>(arguments[0]);
  return !run_grid(x, y, shared_bytes);
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace bigbird
