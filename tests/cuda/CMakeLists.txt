# The kernel's body on a simulated grid. It reads tensors through pointers of any width, as on a GPU.
add_library(cuda_grid OBJECT grid.c)
target_link_libraries(cuda_grid PUBLIC cuda_table)
target_compile_options(cuda_grid PRIVATE -fno-strict-aliasing)

function(add_cuda_test name source)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE test_support cuda_table ${ARGN})
  add_test(NAME ${name} COMMAND ${name})
endfunction()

add_cuda_test(cuda_kernel_on_host test_kernel.c cuda_grid)
if(NOT TARGET cuda_host)
  add_test(NAME cuda_on_gpu COMMAND sh -c "echo 'skipped: built with no working nvcc'; exit 77")
else()
  add_cuda_test(cuda_on_gpu "test_device.c;gpu_support.c" cuda_host cuda_kernel)
  add_cuda_test(cuda_on_mock "test_device.c;gpu_support.c;mock.c" cuda_host cuda_grid)
  add_cuda_test(cuda_calls_on_mock "test_calls.c;gpu_support.c;mock.c" cuda_host cuda_grid)

  set(example ${PROJECT_SOURCE_DIR}/examples/cuda/to_gpu.c)
  add_cuda_test(cuda_example_on_mock "${example};mock.c" cuda_host cuda_grid)

  # The driver maps memory where AddressSanitizer would keep a gap, and never frees some.
  set_tests_properties(cuda_on_gpu PROPERTIES
                       ENVIRONMENT ASAN_OPTIONS=protect_shadow_gap=0:detect_leaks=0)
endif()
set_tests_properties(cuda_on_gpu PROPERTIES SKIP_RETURN_CODE 77)
