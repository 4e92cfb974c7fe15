// What the library tells AddressSanitizer. In other builds this does nothing.
#pragma once

#include <cstddef>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace turnout {

#ifdef __SANITIZE_ADDRESS__
inline constexpr bool kSanitized = true;
inline void forbid_access(const void* first, size_t bytes) { __asan_poison_memory_region(first, bytes); }
inline void allow_access(const void* first, size_t bytes) { __asan_unpoison_memory_region(first, bytes); }
#else
inline constexpr bool kSanitized = false;
inline void forbid_access(const void* /*first*/, size_t /*bytes*/) {}
inline void allow_access(const void* /*first*/, size_t /*bytes*/) {}
#endif

}  // namespace turnout
