# Each bench_*.c is a program that bench/run.py runs.
file(GLOB bench_sources CONFIGURE_DEPENDS bench_*.c)
foreach(source ${bench_sources})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(${name} PRIVATE core)
endforeach()

add_executable(measure measure.c)

if(TARGET retensor-cuda)
  add_executable(time_cuda time_cuda.c)
  target_include_directories(time_cuda PRIVATE ../include ../backends/cuda/include)
  target_link_libraries(time_cuda PRIVATE retensor-cuda)
endif()
