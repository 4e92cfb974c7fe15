# Adds the GPU backends to turnout_objects. Files under src/gemm/sm90 are built for sm_90a alone.
enable_language(CUDA)
find_package(CUDAToolkit 12.8 REQUIRED)

set(TURNOUT_CUDA_ARCHITECTURES "80-real;90" CACHE STRING "Targets of the portable kernels")
option(TURNOUT_TRAP_ON_STALL "Trap on a barrier that waits too long, instead of hanging" OFF)

python_package_dir(cutlass_package cutlass_library)
find_path(TURNOUT_CUTLASS_INCLUDE cute/config.hpp HINTS "${cutlass_package}/source/include" REQUIRED)

file(GLOB_RECURSE kernels CONFIGURE_DEPENDS src/*.cu)
set(hopper_kernels ${kernels})
list(FILTER kernels EXCLUDE REGEX "/src/gemm/sm90/")
list(FILTER hopper_kernels INCLUDE REGEX "/src/gemm/sm90/")
file(GLOB cuda_host_sources CONFIGURE_DEPENDS src/cuda/*.cpp src/gemm/sm*/*.cpp)

target_sources(turnout_objects PRIVATE ${kernels} ${cuda_host_sources})
set_target_properties(turnout_objects PROPERTIES CUDA_ARCHITECTURES "${TURNOUT_CUDA_ARCHITECTURES}")
target_link_libraries(turnout_options INTERFACE CUDA::cudart_static)
target_compile_options(turnout_options INTERFACE
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xfatbin=-compress-all>")

if(hopper_kernels)
  add_library(turnout_hopper OBJECT ${hopper_kernels})
  set_target_properties(turnout_hopper PROPERTIES CUDA_ARCHITECTURES 90a-real)
  target_link_libraries(turnout_hopper PRIVATE turnout_options)
  target_include_directories(turnout_hopper SYSTEM PRIVATE "${TURNOUT_CUTLASS_INCLUDE}")
  target_compile_definitions(turnout_hopper PRIVATE
    TURNOUT_TRAP_ON_STALL=$<OR:$<BOOL:${TURNOUT_TRAP_ON_STALL}>,$<CONFIG:Debug>>)
  target_sources(turnout_objects INTERFACE $<TARGET_OBJECTS:turnout_hopper>)
endif()
