# libretensor-mpi and retensor-mpi. Nothing else depends on them, and without MPI they are left out.
find_package(MPI QUIET COMPONENTS C)
if(NOT MPI_C_FOUND)
  return()
endif()

add_library(mpi_adapter OBJECT transport.c)
target_include_directories(mpi_adapter PUBLIC include ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(mpi_adapter PUBLIC MPI::MPI_C)

add_library(retensor-mpi SHARED)
target_link_libraries(retensor-mpi PRIVATE mpi_adapter PUBLIC retensor)
set_target_properties(retensor-mpi PROPERTIES EXPORT_NAME mpi
                      VERSION ${PROJECT_VERSION} SOVERSION 0
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR} INSTALL_RPATH $ORIGIN)

list(FILTER cli_sources EXCLUDE REGEX "/main\\.c$")
add_executable(mpi_command command.c ${cli_sources})
target_include_directories(mpi_command PRIVATE ${PROJECT_SOURCE_DIR}/cli)
target_link_libraries(mpi_command PRIVATE mpi_adapter core)
set_target_properties(mpi_command PROPERTIES OUTPUT_NAME retensor-mpi
                      RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

install(TARGETS mpi_command)
install(TARGETS retensor-mpi EXPORT retensor)
install(DIRECTORY include/retensor TYPE INCLUDE)
configure_file(retensor-mpi.pc.in retensor-mpi.pc @ONLY)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/retensor-mpi.pc
        DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
