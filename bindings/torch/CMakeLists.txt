# One binary serves PyTorch 2.11 and later, and every Python: it uses only the stable ABI.

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE torch_dir OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

add_library(octavo_torch MODULE
  four_bit.cpp grouped.cpp indexer.cpp inspect.cpp int8.cpp matmul.cpp moe.cpp padding.cpp
  quantize.cpp tensor.cpp torch_cuda.cpp weight.cpp)
target_include_directories(octavo_torch PRIVATE "${PROJECT_SOURCE_DIR}/src")
target_include_directories(octavo_torch SYSTEM PRIVATE "${torch_dir}/include")
target_compile_definitions(octavo_torch PRIVATE TORCH_TARGET_VERSION=0x020B000000000000)
target_link_libraries(octavo_torch PRIVATE octavo "${torch_dir}/lib/libtorch_cpu.so" ${CMAKE_DL_LIBS})
# The static CUDA runtime must stay hidden from PyTorch's own.
target_link_options(octavo_torch PRIVATE "LINKER:--exclude-libs,ALL")

install(TARGETS octavo_torch LIBRARY DESTINATION octavo COMPONENT python EXCLUDE_FROM_ALL)
