// Launches a compiled kernel on XLA's stream. It knows nothing of attention, and finds CUDA's
// driver at run time, so any C++ compiler can build it. The emulator has a driver's interface too.
#include <dlfcn.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace bigbird {
namespace {

// A context, a module, a function or a stream.
using Handle = struct Opaque*;
using Integers = ffi::Span<const int32_t>;

// CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES. Without it a kernel may have only 48 KB.
constexpr int kMaxSharedBytes = 8;
constexpr int64_t kLongestSecondAxis = 65535;

class Driver {
 public:
  explicit Driver(const std::string& path) : library_(dlopen(path.c_str(), RTLD_NOW)) {
    if (!library_) throw std::runtime_error(dlerror());
  }

  // The arguments must have exactly the types that cuda.h gives them.
  template <class... Arguments>
  void operator()(const char* name, Arguments... arguments) const {
    if (int status = find<Arguments...>(name)(arguments...)) {
      const char* text = nullptr;
      find<int, const char**>("cuGetErrorString")(status, &text);
      throw std::runtime_error(std::string(name) + ": " + (text ? text : "unknown error"));
    }
  }

  template <class... Arguments>
  auto find(const char* name) const -> int (*)(Arguments...) {
    void* function = dlsym(library_, name);
    if (!function) throw std::runtime_error(std::string("the driver has no ") + name);
    return reinterpret_cast<int (*)(Arguments...)>(function);
  }

 private:
  void* library_;
};

// Makes the stream's context the thread's current one, while it lives.
class Context {
 public:
  Context(const Driver& driver, Handle stream) : pop_(driver.find<Handle*>("cuCtxPopCurrent_v2")) {
    driver("cuStreamGetCtx", stream, &handle);
    driver("cuCtxPushCurrent_v2", handle);
  }

  ~Context() { pop_(&handle); }

  Handle handle;

 private:
  int (*pop_)(Handle*);
};

// Compiled kernels, which each device loads when it first needs them.
class Module {
 public:
  Module(std::string driver, std::string image) : driver(driver), image_(std::move(image)) {}

  Handle function(const Context& context, std::string_view name, int shared_bytes) {
    // Loading may wait for the device, so it must not hold up the other devices' threads.
    std::unique_lock all(mutex_);
    Loaded& loaded = loaded_[context.handle];
    all.unlock();
    std::lock_guard own(loaded.mutex);
    if (!loaded.module) driver("cuModuleLoadData", &loaded.module, image_.data());
    Handle& known = loaded.functions[std::string(name)];
    if (!known) {
      Handle function;
      driver("cuModuleGetFunction", &function, loaded.module, std::string(name).c_str());
      driver("cuFuncSetAttribute", function, kMaxSharedBytes, shared_bytes);
      known = function;
    }
    return known;
  }

  const Driver driver;

 private:
  struct Loaded {
    std::mutex mutex;
    Handle module = nullptr;
    std::map<std::string, Handle> functions;
  };

  const std::string image_;
  std::mutex mutex_;
  std::map<Handle, Loaded> loaded_;
};

std::mutex modules_mutex;
std::map<std::string, Module> modules;

Module& find_module(std::string_view name) {
  std::lock_guard lock(modules_mutex);
  auto found = modules.find(std::string(name));
  if (found == modules.end()) throw std::runtime_error("it was not compiled in this process");
  return found->second;
}

// An array with `axes` leading axes of `jax.vmap`, of length 1 where the examples share it.
struct Buffer {
  ffi::AnyBuffer buffer;
  size_t axes;

  // The bytes in all but this many leading axes.
  int64_t bytes_after(size_t count) const {
    int64_t bytes = buffer.size_bytes();
    for (size_t i = 0; i < count; ++i) bytes /= buffer.dimensions()[i];
    return bytes;
  }

  int64_t stride(size_t axis) const {
    return buffer.dimensions()[axis] > 1 ? bytes_after(axis + 1) : 0;
  }

  // Adds an `Array` of arguments.h, from this example on.
  void append_to(std::vector<int64_t>& words, int64_t example, const int64_t* shape) const {
    auto address = reinterpret_cast<int64_t>(buffer.untyped_data());
    for (size_t axis = axes; axis-- > 0; example /= shape[axis]) {
      address += example % shape[axis] * stride(axis);
    }
    words.insert(words.end(), {address, axes ? stride(axes - 1) : 0, bytes_after(axes)});
  }
};

// `places` says which buffer each of the kernel's arrays is, or holds -1. `numbers` follow them.
// `rank` is that of the last output outside `jax.vmap`. `zeroed` is a buffer to clear first, or -1.
ffi::Error launch(Handle stream, std::string_view module_name, std::string_view kernel,
                  int32_t jobs, int32_t threads, int32_t shared_bytes, int32_t rank, int32_t zeroed,
                  Integers places, Integers numbers, ffi::RemainingArgs inputs,
                  ffi::RemainingRets outputs) try {
  size_t axes = (*outputs.get<ffi::AnyBuffer>(outputs.size() - 1))->dimensions().size() - rank;
  std::vector<Buffer> buffers;
  for (size_t i = 0; i < inputs.size(); ++i) {
    buffers.push_back({*inputs.get<ffi::AnyBuffer>(i), axes});
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    buffers.push_back({**outputs.get<ffi::AnyBuffer>(i), axes});
  }
  const int64_t* shape = buffers.back().buffer.dimensions().begin();
  int64_t examples = 1, last_axis = axes ? shape[axes - 1] : 1;
  for (size_t axis = 0; axis < axes; ++axis) examples *= shape[axis];

  Module& module = find_module(module_name);
  Context context(module.driver, stream);
  Handle function = module.function(context, kernel, shared_bytes);
  if (zeroed >= 0) {
    ffi::AnyBuffer buffer = buffers[zeroed].buffer;
    auto address = reinterpret_cast<unsigned long long>(buffer.untyped_data());
    module.driver("cuMemsetD8Async", address, uint8_t(0), buffer.size_bytes(), stream);
  }
  // The last axis of `jax.vmap` is the grid's second. Any others take a launch for each example.
  for (int64_t first = 0, count; first < examples; first += count) {
    count = std::min(last_axis - first % last_axis, kLongestSecondAxis);
    std::vector<int64_t> words;
    for (int32_t place : places) {
      place < 0 ? words.resize(words.size() + 3) : buffers[place].append_to(words, first, shape);
    }
    size_t arrays = words.size();
    words.resize(arrays + (numbers.size() + 1) / 2);
    std::memcpy(&words[arrays], numbers.begin(), numbers.size() * sizeof(int32_t));
    void* arguments[] = {words.data()};
    module.driver("cuLaunchKernel", function, unsigned(jobs), unsigned(count), 1u,
                  unsigned(threads), 1u, 1u, unsigned(shared_bytes), stream, &arguments[0],
                  static_cast<void**>(nullptr));
  }
  return ffi::Error::Success();
} catch (const std::exception& error) {
  return ffi::Error::Internal("The kernel " + std::string(kernel) + " failed: " + error.what());
}

// XLA has no streams on a CPU. Outputs start as NaN there, so that whatever is unwritten shows.
ffi::Error launch_on_cpu(std::string_view module, std::string_view kernel, int32_t jobs,
                         int32_t threads, int32_t shared_bytes, int32_t rank, int32_t zeroed,
                         Integers places, Integers numbers, ffi::RemainingArgs inputs,
                         ffi::RemainingRets outputs) {
  for (size_t i = 0; i < outputs.size(); ++i) {
    ffi::AnyBuffer output = **outputs.get<ffi::AnyBuffer>(i);
    std::memset(output.untyped_data(), 0xff, output.size_bytes());
  }
  return launch(nullptr, module, kernel, jobs, threads, shared_bytes, rank, zeroed, places, numbers,
                inputs, outputs);
}

template <class Binding>
auto with_launch_arguments(Binding binding) {
  return std::move(binding)
      .template Attr<std::string_view>("module")
      .template Attr<std::string_view>("kernel")
      .template Attr<int32_t>("jobs")
      .template Attr<int32_t>("threads")
      .template Attr<int32_t>("shared_bytes")
      .template Attr<int32_t>("rank")
      .template Attr<int32_t>("zeroed")
      .template Attr<Integers>("places")
      .template Attr<Integers>("numbers")
      .RemainingArgs()
      .RemainingRets();
}

}  // namespace
}  // namespace bigbird

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    bigbird_launch, bigbird::launch,
    bigbird::with_launch_arguments(ffi::Ffi::Bind().Ctx<ffi::PlatformStream<bigbird::Handle>>()));

XLA_FFI_DEFINE_HANDLER_SYMBOL(bigbird_launch_on_cpu, bigbird::launch_on_cpu,
                              bigbird::with_launch_arguments(ffi::Ffi::Bind()));

// Keeps a copy of the image. It returns false if the driver's library cannot be loaded.
extern "C" bool bigbird_add_module(const char* name, const char* driver, const char* image,
                                   size_t size) try {
  std::lock_guard lock(bigbird::modules_mutex);
  bigbird::modules.try_emplace(name, driver, std::string(image, size));
  return true;
} catch (const std::exception&) {
  return false;
}

#pragma GCC visibility pop
