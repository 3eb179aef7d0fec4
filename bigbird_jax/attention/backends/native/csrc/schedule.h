// Runs a kernel's plan on someone else's threads.
#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "call.h"

namespace bigbird {

// Hands a function to another thread. It is called only before `start` returns, since XLA's pool
// cannot be reached after that.
using Spawn = std::function<void(std::function<void()>)>;
// Called once, by whichever thread finishes last, with an error's message or with an empty one.
using Done = std::function<void(const std::string&)>;

// The calling thread works too. It returns when no task is left to begin, perhaps before `done`.
void start(std::string_view kernel, Call call, const Spawn& spawn, const Done& done);

}  // namespace bigbird
