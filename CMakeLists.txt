cmake_minimum_required(VERSION 3.25.2)
project(octavo VERSION 0.1.0 DESCRIPTION "Low-precision kernels for LLM inference" LANGUAGES CXX)

option(OCTAVO_CUDA "Build the CUDA back ends, if nvcc is found" ON)
option(OCTAVO_TORCH "Build the PyTorch binding" OFF)
option(OCTAVO_TESTS "Build the C++ tests" OFF)
option(OCTAVO_SANITIZE "Build with ASan and UBSan" OFF)
option(OCTAVO_BARRIER_TIMEOUT "Trap, rather than hang, in a barrier that never completes" OFF)
set(OCTAVO_GPU "" CACHE STRING "Build for this compute capability alone, such as 90, and not for all")
set(OCTAVO_ONLY_PTX "" CACHE STRING "For tests: build all but the sm90 kernels as PTX for 80 or 89")

list(APPEND CMAKE_MODULE_PATH "${PROJECT_SOURCE_DIR}/cmake")
include(Toolchain)

add_library(octavo STATIC
  src/cpu/amx_products.cpp
  src/cpu/fused.cpp
  src/cpu/host.cpp
  src/cpu/indexer.cpp
  src/cpu/matmul.cpp
  src/cpu/moe.cpp
  src/cpu/quantize.cpp
  src/cpu/record_products.cpp
  src/cpu/threads.cpp
  src/cpu/token_panel.cpp
  src/cpu/vector_products.cpp
  src/ops/four_bit.cpp
  src/ops/fused.cpp
  src/ops/grouped.cpp
  src/ops/groups.cpp
  src/ops/host_indices.cpp
  src/ops/indexer.cpp
  src/ops/indexer_checks.cpp
  src/ops/int8.cpp
  src/ops/linear.cpp
  src/ops/matmul.cpp
  src/ops/moe.cpp
  src/ops/moe_checks.cpp
  src/ops/moe_in_steps.cpp
  src/ops/padding.cpp
  src/ops/quantize.cpp
  src/ops/steps.cpp
  src/ops/target.cpp
  src/ops/validate.cpp
  src/ops/weight.cpp
  src/plan/moe_steps.cpp
  src/plan/moe/streamed.cpp
  src/plan/moe/tiled.cpp
  src/plan/plan.cpp
  src/plan/request.cpp
  src/plan/sm80/cost_model.cpp
  src/plan/sm80/launch.cpp
  src/plan/sm90/cost_model.cpp
  src/plan/sm90/launch.cpp
  src/reference/fused.cpp
  src/reference/indexer.cpp
  src/reference/matmul.cpp
  src/reference/moe.cpp
  src/reference/quantize.cpp)
add_library(octavo::octavo ALIAS octavo)
target_compile_features(octavo PUBLIC cxx_std_20)
target_include_directories(octavo
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>
  PRIVATE src)
target_link_libraries(octavo PRIVATE Threads::Threads)

octavo_add_isa(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  target_compile_definitions(octavo PRIVATE OCTAVO_X86)
  octavo_add_isa(avx2 -march=x86-64-v3)
  set(avx512 -march=x86-64-v4 -mavx512vnni -mprefer-vector-width=512)
  octavo_add_isa(avx512 ${avx512})
  octavo_add_isa(avx512_bf16 ${avx512} -mavx512vbmi -mavx512bf16)
  octavo_add_isa(amx ${avx512} -mavx512vbmi)
endif()

if(OCTAVO_HAS_CUDA)
  # Each list ends with PTX, which the driver compiles for newer GPUs.
  set(portable_architectures "80-real;89-real;90")
  set(sm80_architectures "80-real;89")
  if(OCTAVO_ONLY_PTX)
    set(portable_architectures "${OCTAVO_ONLY_PTX}-virtual")
    set(sm80_architectures "${OCTAVO_ONLY_PTX}-virtual")
  elseif(OCTAVO_GPU EQUAL 90)
    set(portable_architectures "90-real")
    set(sm80_architectures OFF)
  elseif(OCTAVO_GPU GREATER 90)
    set(portable_architectures "90-virtual")
    set(sm80_architectures "89-virtual")
  elseif(OCTAVO_GPU EQUAL 89)
    set(portable_architectures "89-real")
    set(sm80_architectures "89-real")
  elseif(OCTAVO_GPU)
    set(portable_architectures "80-real")
    set(sm80_architectures "80-real")
  endif()
  octavo_add_kernels(octavo_portable "${portable_architectures}"
    src/cuda/any_layout/matmul.cu
    src/cuda/indexer/cache.cu
    src/cuda/indexer/select/kernel.cu
    src/cuda/moe/combine.cu
    src/cuda/moe/dispatch.cu
    src/cuda/moe/gate.cu
    src/cuda/moe/padding.cu
    src/cuda/moe/streamed/launch.cu
    src/cuda/quant/dequantize.cu
    src/cuda/quant/int8.cu
    src/cuda/quant/quantize.cu
    src/cuda/quant/repack.cu
    src/cuda/quant/rms_norm.cu
    src/cuda/quant/silu_mul.cu
    src/cuda/runtime/clusters.cu)
  octavo_add_kernels(octavo_sm80 "${sm80_architectures}"
    src/cuda/sm80/indexer.cu
    src/cuda/sm80/instances/e2m1.cu
    src/cuda/sm80/instances/fp8.cu
    src/cuda/sm80/instances/fp8_weight_only.cu
    src/cuda/sm80/instances/int8.cu
    src/cuda/sm80/instances/int8_weight_only.cu
    src/cuda/sm80/instances/qserve.cu
    src/cuda/sm80/instances/uint4.cu)
  # These are built for several GPUs, each of which unpacks only its own code.
  target_compile_options(octavo_sm80 PRIVATE -Xfatbin=-compress-all)
  octavo_add_kernels(octavo_sm90 "90a-real"
    src/cuda/sm90/indexer/kernel.cu
    src/cuda/sm90/instances/e2m1_bf16.cu
    src/cuda/sm90/instances/e2m1_fp8.cu
    src/cuda/sm90/instances/fp8_bf16.cu
    src/cuda/sm90/instances/fp8_fp16.cu
    src/cuda/sm90/instances/fp8_fp8.cu
    src/cuda/sm90/instances/fp8_grouped.cu
    src/cuda/sm90/instances/int8_bf16.cu
    src/cuda/sm90/instances/int8_fp16.cu
    src/cuda/sm90/instances/int8_int8.cu
    src/cuda/sm90/instances/qserve_int8.cu
    src/cuda/sm90/instances/uint4_bf16.cu
    src/cuda/sm90/instances/uint4_fp16.cu
    src/cuda/sm90/instances/uint4_fp8.cu
    src/cuda/sm90/moe/instances/e2m1_bf16.cu
    src/cuda/sm90/moe/instances/fp8_fp8.cu
    src/cuda/sm90/moe/instances/uint4_bf16.cu
    src/cuda/sm90/moe/instances/uint4_fp16.cu
    src/cuda/sm90/moe/route.cu)
  if(NOT OCTAVO_ONLY_PTX AND (NOT OCTAVO_GPU OR OCTAVO_GPU EQUAL 90))
    # An sm90 device runs these only in a test, which should see what an A100 runs.
    target_compile_options(octavo_sm80 PRIVATE -gencode=arch=compute_80,code=sm_90)
  endif()
  target_sources(octavo PRIVATE
    src/cuda/indexer/launch.cpp
    src/cuda/launchers.cpp
    src/cuda/runtime/device.cpp
    src/cuda/runtime/launch.cpp
    src/cuda/runtime/tensor_map.cpp
    src/cuda/sm80/launch.cpp
    src/cuda/sm90/launch.cpp
    src/cuda/sm90/moe/launch.cpp)
  target_link_libraries(octavo PRIVATE CUDA::cudart_static)
else()
  target_sources(octavo PRIVATE src/cuda/absent.cpp)
endif()

# For tools/fit_cost_model.py.
add_library(octavo_costs MODULE EXCLUDE_FROM_ALL tools/costs.cpp)
target_include_directories(octavo_costs PRIVATE src)
target_link_libraries(octavo_costs PRIVATE octavo)

include(Install)

if(OCTAVO_TORCH)
  add_subdirectory(bindings/torch)
endif()

if(OCTAVO_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
