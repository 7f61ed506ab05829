# Finds a CUDA toolkit that works. CMake's own CUDA language is not used: it takes seconds to set
# up, and stops the whole build at an nvcc that it dislikes.
set(RETENSOR_NVCC_FLAGS "-arch=compute_75;-code=compute_75,sm_80,sm_90" CACHE STRING
    "Which GPUs to compile for, and any other options for nvcc")

find_program(RETENSOR_NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda
             PATH_SUFFIXES bin)
if(NOT RETENSOR_NVCC)
  return()
endif()
get_filename_component(toolkit ${RETENSOR_NVCC} REALPATH)
get_filename_component(toolkit ${toolkit}/../.. ABSOLUTE)
file(GLOB toolkit_targets ${toolkit}/targets/*)
find_path(RETENSOR_CUDA_HEADERS cuda_runtime_api.h HINTS ${toolkit} ${toolkit_targets}
          PATH_SUFFIXES include)
find_library(RETENSOR_CUDA_RUNTIME libcudart_static.a HINTS ${toolkit} ${toolkit_targets}
             PATH_SUFFIXES lib64 lib)

# Without exceptions and guards, the host code that nvcc writes needs no C++ library.
set(nvcc ${RETENSOR_NVCC} -O2 ${RETENSOR_NVCC_FLAGS} --ftz=false
         -Xcompiler=-fPIC,-fvisibility=hidden,-fno-exceptions,-fno-threadsafe-statics)
set(cuda_runtime ${RETENSOR_CUDA_RUNTIME} -pthread -ldl -lrt)

if(NOT RETENSOR_CUDA_WORKS_WITH STREQUAL "${nvcc}")
  set(probe ${CMAKE_CURRENT_BINARY_DIR}/probe)
  execute_process(COMMAND ${nvcc} -c ${CMAKE_CURRENT_LIST_DIR}/probe.cu -o ${probe}.o TIMEOUT 120
                  RESULT_VARIABLE failure OUTPUT_VARIABLE said ERROR_VARIABLE said)
  if(NOT failure)
    execute_process(COMMAND ${CMAKE_C_COMPILER} -shared -Wl,--no-undefined -o ${probe}.so ${probe}.o
                            ${cuda_runtime}
                    RESULT_VARIABLE failure OUTPUT_VARIABLE said ERROR_VARIABLE said)
  endif()
  if(failure OR NOT RETENSOR_CUDA_HEADERS)
    message(WARNING "The CUDA back end is left out, since ${RETENSOR_NVCC} cannot build it. "
                    "-DRETENSOR_CUDA=OFF stops trying.\n${said}")
    return()
  endif()
  set(RETENSOR_CUDA_WORKS_WITH "${nvcc}" CACHE INTERNAL "The command that passed the probe")
endif()
set(cuda_works TRUE)
