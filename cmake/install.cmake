# Installs the library, its headers and a CMake package. In a wheel they lie inside the Python package.
include(CMakePackageConfigHelpers)
if(SKBUILD)
  set(CMAKE_INSTALL_LIBDIR lib)
endif()
include(GNUInstallDirs)
set(package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/turnout")

install(TARGETS turnout EXPORT turnout INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(FILES ${TURNOUT_OPENBLAS_FILES} TYPE LIB)
install(DIRECTORY include/turnout TYPE INCLUDE)
install(FILES "${TURNOUT_DLPACK_INCLUDE}/dlpack/dlpack.h" DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}/dlpack")

install(EXPORT turnout NAMESPACE turnout:: FILE turnoutConfig.cmake DESTINATION "${package_folder}")
# Later releases only append to the C API, so any of them serves a request for an earlier one.
write_basic_package_version_file(turnoutConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES "${PROJECT_BINARY_DIR}/turnoutConfigVersion.cmake" DESTINATION "${package_folder}")

if(SKBUILD)
  install(TARGETS _C LIBRARY DESTINATION .)
  # A wheel may not rely on the system's OpenMP. The copy keeps its name, as PyTorch's does, so that a process
  # loads only one of them and torch.set_num_threads reaches our loops.
  if(OpenMP_gomp_LIBRARY MATCHES "\\.so$")
    file(REAL_PATH "${OpenMP_gomp_LIBRARY}" openmp_library)
    install(FILES "${openmp_library}" TYPE LIB RENAME libgomp.so.1)
    file(GLOB openmp_licences /usr/share/doc/libgomp1/copyright /usr/share/licenses/libgcc/COPYING.RUNTIME)
    install(FILES ${openmp_licences} DESTINATION lib/LICENSE.libgomp)
  endif()
endif()
