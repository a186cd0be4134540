find_package(GTest)
if(NOT TARGET GTest::gmock)
  message(FATAL_ERROR "The C++ tests need GoogleTest: sudo apt-get install libgtest-dev libgmock-dev")
endif()
include(GoogleTest)

add_executable(octavo_tests
  api_test.cpp cpu_test.cpp format_test.cpp four_bit_api_test.cpp four_bit_decode_test.cpp
  grouped_api_test.cpp grouped_plan_test.cpp indexer_api_test.cpp moe_plan_test.cpp
  numeric_test.cpp sm80_decode_test.cpp sm80_plan_test.cpp sm90_plan_test.cpp validate_test.cpp
  w4a8_api_test.cpp weight_api_test.cpp)
target_include_directories(octavo_tests PRIVATE "${PROJECT_SOURCE_DIR}/src")
target_link_libraries(octavo_tests PRIVATE octavo GTest::gtest_main GTest::gmock)
if(OCTAVO_HAS_CUDA)
  target_compile_definitions(octavo_tests PRIVATE OCTAVO_TEST_CUDA)
  target_link_libraries(octavo_tests PRIVATE CUDA::cudart_static)
endif()
gtest_discover_tests(octavo_tests)

# Each instruction set's object may share its table with the linker, and no function.
foreach(isa portable avx2 avx512 avx512_bf16 amx)
  if(TARGET octavo_cpu_${isa})
    add_test(NAME Isa.KeepsItsCodeToItself/${isa}
      COMMAND "${CMAKE_NM}" --extern-only --defined-only "$<TARGET_OBJECTS:octavo_cpu_${isa}>")
    set_tests_properties(Isa.KeepsItsCodeToItself/${isa} PROPERTIES
      PASS_REGULAR_EXPRESSION " [DR] .*Kernels" FAIL_REGULAR_EXPRESSION " [TW] ")
  endif()
endforeach()

if(OCTAVO_HAS_CUDA AND TARGET octavo_torch)
  add_test(NAME Library.StaysSmall
    COMMAND "${CMAKE_COMMAND}" "-DLIBRARY=$<TARGET_FILE:octavo_torch>" "-DNM=${CMAKE_NM}"
      -P "${CMAKE_CURRENT_SOURCE_DIR}/check_library_size.cmake")
endif()

# The example is built as a user would build it: against an installed package.
if(NOT OCTAVO_SANITIZE)
  set(prefix "${CMAKE_CURRENT_BINARY_DIR}/prefix")
  add_test(NAME Package.Installs
    COMMAND "${CMAKE_COMMAND}" --install "${PROJECT_BINARY_DIR}" --prefix "${prefix}")
  add_test(NAME Package.BuildsAndRunsTheExample
    COMMAND "${CMAKE_CTEST_COMMAND}"
      --build-and-test "${PROJECT_SOURCE_DIR}/examples/cpp" "${CMAKE_CURRENT_BINARY_DIR}/example"
      --build-generator "${CMAKE_GENERATOR}"
      --build-makeprogram "${CMAKE_MAKE_PROGRAM}"
      --build-options "-DCMAKE_PREFIX_PATH=${prefix}"
      --test-command linear)
  set_tests_properties(Package.Installs PROPERTIES FIXTURES_SETUP package)
  set_tests_properties(Package.BuildsAndRunsTheExample PROPERTIES FIXTURES_REQUIRED package)
endif()
