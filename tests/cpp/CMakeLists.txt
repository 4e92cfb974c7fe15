file(GLOB test_sources CONFIGURE_DEPENDS *.cpp)
add_executable(turnout_tests ${test_sources})
target_link_libraries(turnout_tests PRIVATE turnout_objects GTest::gtest_main)
target_include_directories(turnout_tests PRIVATE ..)
carry_openblas(turnout_tests)
add_test(NAME turnout_tests COMMAND turnout_tests)
python_package_dir(nvidia_package nvidia)
if(EXISTS "${nvidia_package}/cu13/lib/libcublasLt.so.13")
  set_tests_properties(turnout_tests PROPERTIES
    ENVIRONMENT "TURNOUT_CUBLASLT_LIBRARY=${nvidia_package}/cu13/lib/libcublasLt.so.13")
endif()

# A separate project finds the installed library. The Python tests do the same with a wheel's.
if(NOT TURNOUT_PYTHON)
  set(prefix "${CMAKE_CURRENT_BINARY_DIR}/installed")
  list(JOIN sanitizers " " example_flags)
  add_test(NAME install COMMAND "${CMAKE_COMMAND}" --install "${PROJECT_BINARY_DIR}" --prefix "${prefix}")
  add_test(NAME c_example COMMAND "${CMAKE_CTEST_COMMAND}"
    --build-and-test "${PROJECT_SOURCE_DIR}/examples/c" "${CMAKE_CURRENT_BINARY_DIR}/example"
    --build-generator "${CMAKE_GENERATOR}"
    --build-options "-DCMAKE_PREFIX_PATH=${prefix}" "-DCMAKE_C_FLAGS=${example_flags}" --test-command layer)
  set_tests_properties(install PROPERTIES FIXTURES_SETUP installed)
  set_tests_properties(c_example PROPERTIES FIXTURES_REQUIRED installed)
endif()
