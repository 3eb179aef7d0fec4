// The library's two exports. This file is compiled for the baseline processor, so both are safe to
// call anywhere, and it is the only one that knows XLA.
#include <string_view>

#include "xla/ffi/api/ffi.h"

#include "schedule.h"

namespace ffi = xla::ffi;

namespace bigbird {
namespace {

Array view(const ffi::AnyBuffer& buffer) {
  auto shape = buffer.dimensions();
  return {static_cast<char*>(buffer.untyped_data()),
          Index(ffi::ByteWidth(buffer.element_type())),
          {shape.begin(), shape.end()}};
}

ffi::Future run(ffi::ThreadPool pool, std::string_view kernel, ffi::RemainingArgs inputs,
                ffi::RemainingRets outputs) {
  Call call{{}, {}, pool.num_threads()};
  for (size_t i = 0; i < inputs.size(); ++i) {
    call.inputs.push_back(view(*inputs.get<ffi::AnyBuffer>(i)));
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    call.outputs.push_back(view(**outputs.get<ffi::AnyBuffer>(i)));
  }
  ffi::Promise promise;
  ffi::Future future(promise);
  start(
      kernel, std::move(call),
      [&pool](std::function<void()> work) { pool.Schedule(std::move(work)); },
      [promise](const std::string& error) mutable {
        error.empty() ? promise.SetAvailable() : promise.SetError(ffi::Error::Internal(error));
      });
  return future;
}

}  // namespace
}  // namespace bigbird

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(bigbird_kernel, bigbird::run,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Attr<std::string_view>("kernel")
                                  .RemainingArgs()
                                  .RemainingRets());

// Whether this processor, and its operating system, can run the build of this name.
extern "C" bool bigbird_can_run(const char* name) {
  std::string_view instructions = name;
#if defined(__x86_64__)
  bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (instructions == "avx2") return avx2;
  if (instructions == "avx512") return avx2 && __builtin_cpu_supports("avx512bw");
#endif
  return instructions == "baseline";
}

#pragma GCC visibility pop
