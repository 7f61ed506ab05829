# Each test_*.c is a plain program that needs only libc, so that neon.sh can cross-compile it.
add_library(kernel_test_support STATIC support.c)
target_include_directories(kernel_test_support PUBLIC ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(kernel_test_support PUBLIC core)

file(GLOB test_sources CONFIGURE_DEPENDS test_*.c)
foreach(source ${test_sources})
  get_filename_component(name ${source} NAME_WE)
  add_executable(kernels_${name} ${source})
  target_link_libraries(kernels_${name} PRIVATE kernel_test_support)
  add_test(NAME kernels_${name} COMMAND kernels_${name})
endforeach()

add_test(NAME kernels_test_forced_choice COMMAND kernels_test_choice)
set_tests_properties(kernels_test_forced_choice PROPERTIES ENVIRONMENT RETENSOR_ISA=scalar)
