# libretensor-mpi. Nothing else depends on it, and without MPI it is left out.
find_package(MPI QUIET COMPONENTS C)
if(NOT MPI_C_FOUND)
  return()
endif()

add_library(mpi_adapter OBJECT transport.c)
target_include_directories(mpi_adapter PUBLIC include ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(mpi_adapter PUBLIC MPI::MPI_C)

add_library(retensor-mpi SHARED)
target_link_libraries(retensor-mpi PRIVATE mpi_adapter PUBLIC retensor)
set_target_properties(retensor-mpi PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0 EXPORT_NAME mpi
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR} INSTALL_RPATH $ORIGIN)

install(TARGETS retensor-mpi EXPORT retensor)
install(DIRECTORY include/retensor TYPE INCLUDE)
configure_file(retensor-mpi.pc.in retensor-mpi.pc @ONLY)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/retensor-mpi.pc
        DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
