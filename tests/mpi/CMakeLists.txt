# The adapter under a real mpirun. Jobs are tested on threads in tests/c, and end to end in Python.
add_executable(test_mpi_adapter test_adapter.c)
target_include_directories(test_mpi_adapter PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(test_mpi_adapter PRIVATE mpi_adapter core)
add_test(NAME test_mpi_adapter
         COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/mpirun.sh -n 3 $<TARGET_FILE:test_mpi_adapter>)
# Open MPI keeps memory to the end.
set_tests_properties(test_mpi_adapter PROPERTIES ENVIRONMENT ASAN_OPTIONS=detect_leaks=0
                     TIMEOUT 120)

# The examples are built against an installation in Python. This tells the linter their flags.
file(GLOB mpi_examples CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/examples/mpi/*.c)
add_library(mpi_examples OBJECT EXCLUDE_FROM_ALL ${mpi_examples})
target_link_libraries(mpi_examples PRIVATE mpi_adapter)
