// A seeded fuzz of the C API's argument checks: valid calls of every operation, with a few things changed.
// A refused call has to write nothing and give a message, and an accepted one has to stay in bounds.
// TURNOUT_FUZZ_CALLS sets the calls per operation, and TURNOUT_FUZZ_SEED the seed of the first.
#include <gtest/gtest.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <string>

#include "placed_call.h"

namespace turnout::fuzz {
namespace {

constexpr size_t kMaxWorkspaceBytes = size_t{1} << 25;

std::string current_call;

void print_current_call(int signal) {
  std::signal(signal, SIG_DFL);
  if (write(STDERR_FILENO, current_call.data(), current_call.size()) >= 0) std::raise(signal);
}

int64_t setting(const char* name, int64_t fallback) {
  const char* value = std::getenv(name);
  return value != nullptr ? std::stoll(value) : fallback;
}

void expect_nothing_written(const PlacedCall& call) {
  for (const auto& [name, tensor] : call.tensors())
    EXPECT_TRUE(tensor.is_unchanged()) << name << " was written";
}

void expect_refusal(const Draft& draft, turnout_status status) {
  const std::string message = turnout_last_error();
  const std::string prefix = "turnout_" + std::string(draft.operation->name) + ": ";
  EXPECT_LE(status, TURNOUT_UNSUPPORTED) << message;
  EXPECT_TRUE(message.starts_with(prefix) && message.size() > prefix.size()) << message;
}

// Returns whether the call was accepted, if only as a query.
bool check(const Draft& draft, Random& random) {
  const PlacedCall call(draft, random);
  // A message that is left from before would name this function.
  EXPECT_NE(turnout_set_num_threads(-1), TURNOUT_OK);
  size_t bytes = 0;
  const turnout_status queried = call.query(bytes);
  if (queried != TURNOUT_OK) expect_refusal(draft, queried);
  expect_nothing_written(call);
  const auto is_runnable = [](const auto& entry) { return entry.second.is_runnable(); };
  if (bytes > kMaxWorkspaceBytes || !std::ranges::all_of(call.tensors(), is_runnable))
    return queried == TURNOUT_OK;

  const turnout_status status = call.run(bytes);
  if (status != TURNOUT_OK) {
    expect_refusal(draft, status);
    expect_nothing_written(call);
    return false;
  }
  EXPECT_EQ(queried, TURNOUT_OK) << "a query refused what a run accepts";
  EXPECT_TRUE(bytes == 0 || (draft.workspace_shortfall == 0 && !draft.null_workspace && !draft.null_context))
      << "the workspace was too small";
  for (const auto& [name, tensor] : call.tensors()) {
    EXPECT_TRUE(tensor.changed_only_where_allowed()) << name << " was written where it must not be";
  }
  return true;
}

class Fuzz : public testing::Test {
 public:
  explicit Fuzz(const bindings::Operation& operation) : operation_(operation) {}

  void TestBody() override {
    const int64_t first = setting("TURNOUT_FUZZ_SEED", 0);
    const int64_t calls = setting("TURNOUT_FUZZ_CALLS", 1000 + 50 * std::ssize(operation_.fields));
    for (int64_t seed = first; seed < first + calls; ++seed) {
      Random random(seed);
      Draft draft = valid_call(operation_, random);
      draft.workspace_offset = random.pick({0, 1, 8, 255});
      const int changes = random.pick({0, 1, 1, 1, 1, 2, 2, 3});
      for (int i = 0; i < changes; ++i) mutate(draft, random);
      current_call = "seed " + std::to_string(seed) + ": " + describe(draft);
      const bool accepted = check(draft, random);
      EXPECT_TRUE(accepted || changes > 0) << "a valid call was refused: " << turnout_last_error();
      if (HasFailure()) FAIL() << current_call;
    }
  }

 private:
  const bindings::Operation& operation_;
};

}  // namespace
}  // namespace turnout::fuzz

int main(int argc, char** argv) {
  using turnout::fuzz::Fuzz;
  testing::InitGoogleTest(&argc, argv);
  std::signal(SIGABRT, turnout::fuzz::print_current_call);
  for (const turnout::bindings::Operation& operation : turnout::bindings::operations()) {
    testing::RegisterTest("Fuzz", std::string(operation.name).c_str(), nullptr, nullptr, __FILE__, __LINE__,
                          [&]() -> Fuzz* { return new Fuzz(operation); });
  }
  return RUN_ALL_TESTS();
}
