# Only an instruction set's own files get its compiler flags.
# NEON is part of every 64-bit Arm processor, and needs none.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set_source_files_properties(src/kernels/avx2.c PROPERTIES COMPILE_OPTIONS "-mavx2;-mf16c")
endif()
