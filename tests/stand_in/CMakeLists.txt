add_library(turnout_stand_in MODULE library.cu)
target_link_libraries(turnout_stand_in PRIVATE turnout_options)
target_include_directories(turnout_stand_in PRIVATE ..)
set_target_properties(turnout_stand_in PROPERTIES CUDA_ARCHITECTURES 80)

# The library's own objects, with each function that the file replaces sent there.
add_library(turnout_simulated MODULE simulated_gpus.cpp)
target_link_libraries(turnout_simulated PRIVATE turnout_objects)
set_target_properties(turnout_simulated PROPERTIES LINKER_LANGUAGE CXX)
file(READ simulated_gpus.cpp source)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS simulated_gpus.cpp)
string(REGEX MATCHALL "(__wrap_|TURNOUT_MOVE_TENSOR\\()(_|cuda)[A-Za-z0-9_]+" wraps "${source}")
list(TRANSFORM wraps REPLACE "^(__wrap_|TURNOUT_MOVE_TENSOR\\()(.+)$" "LINKER:--wrap=\\2")
target_link_options(turnout_simulated PRIVATE ${wraps})

# The Python tests look for them beside libturnout.so, so a build with tests puts them there.
foreach(target turnout_stand_in turnout_simulated)
  target_link_options(${target} PRIVATE LINKER:--exclude-libs,ALL)
  if(TURNOUT_IN_PLACE)
    set_target_properties(${target} PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${PROJECT_SOURCE_DIR}/python/turnout/lib")
  elseif(SKBUILD)
    install(TARGETS ${target} LIBRARY DESTINATION lib)
  endif()
endforeach()
