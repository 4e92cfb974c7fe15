# Adds the GPU backends to turnout_objects. Files under src/gemm/sm90 are built for sm_90a alone.
set(TURNOUT_CUDA_ARCHITECTURES "80-real;90;100-real;120-real" CACHE STRING "Targets of the portable kernels")
option(TURNOUT_TRAP_ON_STALL "Trap on a barrier that waits too long, instead of hanging" OFF)

python_package_dir(cutlass_package cutlass_library)
find_path(TURNOUT_CUTLASS_INCLUDE cute/config.hpp HINTS "${cutlass_package}/source/include" REQUIRED)

file(GLOB_RECURSE kernels CONFIGURE_DEPENDS src/*.cu)
set(hopper_kernels ${kernels})
list(FILTER kernels EXCLUDE REGEX "/src/gemm/sm90/")
list(FILTER hopper_kernels INCLUDE REGEX "/src/gemm/sm90/")
file(GLOB_RECURSE cuda_host_sources CONFIGURE_DEPENDS src/*.cpp)
list(FILTER cuda_host_sources INCLUDE REGEX "/src/(cuda|gemm/sm[0-9]+)/")

target_sources(turnout_objects PRIVATE ${kernels} ${cuda_host_sources})

# No kernel uses an instruction that is later than Hopper. So where its PTX is made anyway, Blackwell's machine
# code is assembled from that, which saves a pass of the compiler's front end for each card.
set(architectures ${TURNOUT_CUDA_ARCHITECTURES})
set(assembled ${architectures})
list(FILTER assembled INCLUDE REGEX "^1[0-9][0-9]-real$")
if(assembled AND ";${architectures};" MATCHES ";90(-real|-virtual)?;")
  list(REMOVE_ITEM architectures ${assembled})
  list(TRANSFORM assembled REPLACE "^([0-9]+)-real$" "--generate-code=arch=compute_90,code=sm_\\1")
  target_compile_options(turnout_objects PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${assembled}>")
endif()
set_target_properties(turnout_objects PROPERTIES CUDA_ARCHITECTURES "${architectures}")
# Ada runs Ampere's code, except where its FP8 tensor cores are of use.
if(";${architectures};" MATCHES ";80(-real)?;" AND NOT architectures MATCHES "89")
  set_source_files_properties(src/gemm/sm80/scaled.cu PROPERTIES COMPILE_OPTIONS
    "--generate-code=arch=compute_89,code=sm_89")
endif()
list(JOIN TURNOUT_CUDA_ARCHITECTURES ", " gpu_code)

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
