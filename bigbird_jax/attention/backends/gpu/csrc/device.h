// All that the kernels ask of a GPU. emulator/device.h gives the same on a CPU.
#pragma once

#include "arguments.h"

#define DEVICE __device__ __forceinline__
#define KERNEL(name, blocks_at_once)                                     \
  extern "C" __global__ void __launch_bounds__(kThreads, blocks_at_once) \
      name(const __grid_constant__ Arguments a)

#if BIGBIRD_BFLOAT16
#define BIGBIRD_TYPE "bf16"
#else
#define BIGBIRD_TYPE "f16"
#endif

namespace bigbird {

// A place in shared memory, in bytes.
using Address = Word;

DEVICE int thread() { return threadIdx.x; }
DEVICE int job() { return blockIdx.x; }
DEVICE int example() { return blockIdx.y; }

// Only the emulator checks.
DEVICE void expect(bool, const char*) {}

DEVICE void barrier() { __syncthreads(); }
DEVICE Word ballot(bool vote) { return __ballot_sync(~0u, vote); }
DEVICE Word from_lane(Word x, int lane) { return __shfl_sync(~0u, x, lane); }
DEVICE float from_partner(float x, int flip) { return __shfl_xor_sync(~0u, x, flip); }
DEVICE int lowest_bit(Word x) { return __ffs(x) - 1; }

DEVICE float infinity() { return __int_as_float(0x7f800000); }
DEVICE float larger(float x, float y) { return fmaxf(x, y); }
DEVICE float log_2(float x) { return __log2f(x); }

DEVICE float exp_2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Two numbers, each rounded to 16 bits.
DEVICE Word pack(float low, float high) {
  Word pair;
  asm("cvt.rn." BIGBIRD_TYPE "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// For memory that nothing writes during the launch.
template <class T>
DEVICE T read_global(const T* from) {
  return __ldg(from);
}

DEVICE void add_atomically(float* to, float x) { atomicAdd(to, x); }

DEVICE Address shared_memory() {
  extern __shared__ __align__(128) char memory[];
  return Address(__cvta_generic_to_shared(memory));
}

DEVICE void write_shared(Address to, Word x) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(to), "r"(x) : "memory");
}

DEVICE void write_shared(Address to, float x, float y) {
  asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(to), "f"(x), "f"(y) : "memory");
}

DEVICE float read_shared(Address from) {
  float x;
  asm volatile("ld.shared.f32 %0, [%1];" : "=f"(x) : "r"(from) : "memory");
  return x;
}

DEVICE void read_shared(Address from, float (&x)[2]) {
  asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(x[0]), "=f"(x[1]) : "r"(from) : "memory");
}

// Starts to copy 16 bytes, or to write 16 zeros if they are not `real`.
DEVICE void copy_in(Address to, const void* from, bool real) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to),
               "l"(__cvta_generic_to_global(from)), "r"(real ? 16 : 0)
               : "memory");
}

// Waits for this thread's own copies.
DEVICE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Copies 16 bytes.
DEVICE void copy_out(void* to, Address from) {
  uint4 x;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
               : "r"(from)
               : "memory");
  *static_cast<uint4*>(to) = x;
}

// Four matrices of 8 x 8. Lanes 8i to 8i + 7 each point at one row of the i-th.
DEVICE void load_matrices(Word (&x)[4], Address row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
               : "r"(row)
               : "memory");
}

DEVICE void load_matrices_transposed(Word (&x)[4], Address row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
               : "r"(row)
               : "memory");
}

// c [16, 8] += a [16, 16] b [16, 8], on the tensor cores.
DEVICE void multiply_add(float (&c)[4], const Word (&a)[4], Word b0, Word b1) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." BIGBIRD_TYPE "." BIGBIRD_TYPE
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

}  // namespace bigbird
