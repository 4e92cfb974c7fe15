python_package_dir(nanobind_package nanobind)
find_package(nanobind CONFIG REQUIRED HINTS "${nanobind_package}/cmake")
python_package_dir(jaxlib_package jaxlib)
find_path(TURNOUT_XLA_INCLUDE xla/ffi/api/ffi.h HINTS "${jaxlib_package}/include" REQUIRED)

file(GLOB binding_sources CONFIGURE_DEPENDS ops/*.cpp python/*.cpp xla/*.cpp)
# Split mode: one binary for Python 3.11 and later.
nanobind_add_module(_C BACKEND_MODULE nanobind_backend STABLE_ABI_VERSION 3.11 NOMINSIZE NB_SUPPRESS_WARNINGS
                    ${binding_sources})
target_include_directories(_C PRIVATE . ../src)
target_include_directories(_C SYSTEM PRIVATE "${TURNOUT_XLA_INCLUDE}")
target_link_libraries(_C PRIVATE turnout OpenMP::OpenMP_CXX)
set_target_properties(_C PROPERTIES BUILD_RPATH_USE_ORIGIN ON INSTALL_RPATH "$ORIGIN/lib")
if(TURNOUT_IN_PLACE)
  set_target_properties(_C PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${PROJECT_SOURCE_DIR}/python/turnout")
endif()
