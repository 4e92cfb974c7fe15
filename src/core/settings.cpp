#include "core/settings.h"

#include <cstdlib>
#include <string_view>

#include "core/error.h"

namespace turnout {
namespace {

bool is_switched_on(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr && *value != '\0' && std::string_view(value) != "0";
}

int64_t positive_number(const char* variable, int64_t otherwise) {
  const char* value = std::getenv(variable);
  const int64_t number = value != nullptr ? std::strtoll(value, nullptr, 10) : 0;
  return number > 0 ? number : otherwise;
}

CublasLtUse cublaslt_use() {
  const char* value = std::getenv("TURNOUT_CUBLASLT");
  const std::string_view given = value != nullptr ? value : "";
  if (given == "always") return CublasLtUse::kAlways;
  return given == "0" ? CublasLtUse::kNever : CublasLtUse::kWherePays;
}

}  // namespace

Settings& settings() {
  static Settings instance{.force_portable = is_switched_on("TURNOUT_PORTABLE"),
                           .check_values = is_switched_on("TURNOUT_CHECK"),
                           .dequantized_bytes = positive_number("TURNOUT_WIDENED_BYTES", int64_t{512} << 20),
                           .cublaslt = cublaslt_use()};
  return instance;
}

}  // namespace turnout

using namespace turnout;

turnout_status turnout_set_sm_limit(int32_t limit) {
  return guarded("turnout_set_sm_limit", [&] {
    require(limit >= 0, "limit must not be negative, got ", limit);
    settings().sm_limit = limit;
  });
}

turnout_status turnout_force_portable(int32_t on) {
  settings().force_portable = on != 0;
  return TURNOUT_OK;
}

turnout_status turnout_set_num_threads(int32_t threads) {
  return guarded("turnout_set_num_threads", [&] {
    require(threads >= 0 && threads <= 1024, "threads must be between 0 and 1024, got ", threads);
    settings().num_threads = threads;
  });
}
