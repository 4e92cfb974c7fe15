# Finds the CUDA compiler: the one that the user names, or else a toolkit's, or else that of NVIDIA's wheels,
# which pip installs for the build.
function(check_nvcc_release is_recent path)
  execute_process(COMMAND "${path}" --version OUTPUT_VARIABLE text ERROR_QUIET)
  if(NOT text MATCHES "release ([0-9.]+)" OR CMAKE_MATCH_1 VERSION_LESS 12.8)
    set(${is_recent} FALSE PARENT_SCOPE)
  endif()
endfunction()

if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  python_package_dir(nvcc_package nvidia.cu13)
  find_program(nvcc nvcc NO_CACHE VALIDATOR check_nvcc_release
               PATHS "$ENV{CUDA_HOME}" "$ENV{CUDA_PATH}" /usr/local/cuda "${nvcc_package}" PATH_SUFFIXES bin)
  if(NOT nvcc)
    message(FATAL_ERROR
      "turnout needs nvcc 12.8 or later, and found none. Install turnout with pip and without "
      "--no-build-isolation, which fetches nvcc from NVIDIA's wheels, or put a CUDA toolkit on the PATH. "
      "To build for the CPU alone, set CMAKE_ARGS=-DTURNOUT_CUDA=OFF.")
  endif()

  if(nvcc MATCHES "/nvidia/cu13/bin/nvcc$")
    execute_process(COMMAND nvidia-smi --query-gpu=driver_version --format=csv,noheader
                    OUTPUT_VARIABLE driver ERROR_QUIET)
    if(driver MATCHES "^([0-9]+)\\." AND CMAKE_MATCH_1 LESS 580)
      message(FATAL_ERROR
        "turnout found no CUDA toolkit of 12.8 or later, and the driver is too old for NVIDIA's wheels of "
        "CUDA 13: it is release ${CMAKE_MATCH_1}, and they need 580. Update the driver, or put a CUDA 12.8 or "
        "12.9 toolkit on the PATH. To build for another machine, set CUDACXX to an nvcc.")
    endif()
  endif()
  set(CMAKE_CUDA_COMPILER "${nvcc}" CACHE FILEPATH "The CUDA compiler" FORCE)
endif()

# The wheels have no lib64, where nvcc and CMake look, and no libcudart.so.
if(CMAKE_CUDA_COMPILER MATCHES "^(.*/nvidia/cu13)/bin/nvcc$")
  set(ENV{LIBRARY_PATH} "${CMAKE_MATCH_1}/lib")
  set(CUDA_CUDART "${CMAKE_MATCH_1}/lib/libcudart.so.13" CACHE FILEPATH "")
  set(CUDA_cudart_static_LIBRARY "${CMAKE_MATCH_1}/lib/libcudart_static.a" CACHE FILEPATH "")
endif()

enable_language(CUDA)
find_package(CUDAToolkit 12.8 REQUIRED)
