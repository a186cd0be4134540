# Fails if LIBRARY is too large, or has too many kernels. NM is the program that lists its symbols.

set(most_bytes 30000000)
set(most_kernels 326)

file(SIZE "${LIBRARY}" bytes)

# nvcc gives each kernel one host stub, however many GPUs it is compiled for. The stub may be
# inlined, but its static variables remain, and their names start with its own.
execute_process(COMMAND "${NM}" "${LIBRARY}" OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "_ZZL?[0-9]+__device_stub_[^\n]*" stubs "${symbols}")
list(TRANSFORM stubs REPLACE "E[0-9]+__[a-z]+$" "")
list(REMOVE_DUPLICATES stubs)
list(LENGTH stubs kernels)

message(STATUS "${bytes} bytes, ${kernels} kernels")
if(bytes GREATER most_bytes)
  message(SEND_ERROR "expected at most ${most_bytes} bytes, got ${bytes}")
endif()
if(kernels EQUAL 0 OR kernels GREATER most_kernels)
  message(SEND_ERROR "expected from 1 to ${most_kernels} kernels, got ${kernels}")
endif()
