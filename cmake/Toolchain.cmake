# Compilers, flags and the rules that build kernels.

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)

find_program(OCTAVO_CCACHE ccache)
if(OCTAVO_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER "${OCTAVO_CCACHE}")
  set(CMAKE_CUDA_COMPILER_LAUNCHER "${OCTAVO_CCACHE}")
endif()

# No contraction: the reference must round as written on every processor.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-ffp-contract=off>")
if(OCTAVO_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${sanitizers}>")
  add_link_options(${sanitizers})
endif()

find_package(Threads REQUIRED)

set(OCTAVO_HAS_CUDA OFF)
if(OCTAVO_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    enable_language(CUDA)
    find_package(CUDAToolkit 13.0 REQUIRED)
    set(OCTAVO_HAS_CUDA ON)
  else()
    message(WARNING "nvcc was not found: building Octavo for the CPU only")
  endif()
endif()

# Compiles the CPU's inner loops for one instruction set, with the flags that follow its name.
# They must be inlined in every kind of build: see src/cpu/loops/table.hpp.
function(octavo_add_isa name)
  add_library(octavo_cpu_${name} OBJECT src/cpu/isa/${name}.cpp)
  target_include_directories(octavo_cpu_${name} PRIVATE include src)
  target_compile_options(octavo_cpu_${name} PRIVATE -O3 -fno-trapping-math -fno-math-errno -Wno-psabi ${ARGN})
  target_sources(octavo PRIVATE $<TARGET_OBJECTS:octavo_cpu_${name}>)
endfunction()

# Compiles the sources for `architectures` into the library.
function(octavo_add_kernels name architectures)
  add_library(${name} OBJECT ${ARGN})
  target_include_directories(${name} PRIVATE include src)
  target_compile_options(${name} PRIVATE -Xptxas=--warn-on-spills)
  if(OCTAVO_BARRIER_TIMEOUT)
    target_compile_definitions(${name} PRIVATE OCTAVO_BARRIER_TIMEOUT)
  endif()
  set(launcher ${CMAKE_CUDA_COMPILER_LAUNCHER})
  if(NOT OCTAVO_BARRIER_TIMEOUT AND NOT CMAKE_BUILD_TYPE STREQUAL "Debug")
    list(PREPEND launcher sh "${PROJECT_SOURCE_DIR}/cmake/refuse-slow-kernels.sh")
  endif()
  set_target_properties(${name} PROPERTIES
    CUDA_ARCHITECTURES "${architectures}"
    CUDA_COMPILER_LAUNCHER "${launcher}")
  target_sources(octavo PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()
