file(GLOB fuzz_sources CONFIGURE_DEPENDS *.cpp "${PROJECT_SOURCE_DIR}/bindings/ops/*.cpp")
add_executable(turnout_fuzz ${fuzz_sources})
target_include_directories(turnout_fuzz PRIVATE "${PROJECT_SOURCE_DIR}/bindings" "${PROJECT_SOURCE_DIR}/src")
target_link_libraries(turnout_fuzz PRIVATE turnout GTest::gtest)
# Its time goes into the library, and optimizing it would take longer than running it.
target_compile_options(turnout_fuzz PRIVATE -O0)
add_test(NAME turnout_fuzz COMMAND turnout_fuzz)
# An abort makes it print the call.
set_tests_properties(turnout_fuzz PROPERTIES
  ENVIRONMENT "ASAN_OPTIONS=abort_on_error=1;UBSAN_OPTIONS=abort_on_error=1:print_stacktrace=1")
