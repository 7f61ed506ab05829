# What `make install` puts under its prefix. Nothing installed names the prefix, so it can be moved.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/retensor)
install(TARGETS command)
install(TARGETS retensor EXPORT retensor INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/retensor TYPE INCLUDE)

# The library is shared, so its users need none of its dependencies.
install(EXPORT retensor NAMESPACE retensor:: FILE retensor-config.cmake
        DESTINATION ${package_folder})
write_basic_package_version_file(retensor-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/retensor-config-version.cmake DESTINATION ${package_folder})

file(RELATIVE_PATH up_to_headers ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/retensor.pc.in retensor.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/retensor.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
