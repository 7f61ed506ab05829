cmake_minimum_required(VERSION 3.18)
file(STRINGS include/retensor/error.h version_line REGEX "define RT_VERSION")
string(REGEX MATCH "[0-9.]+" version "${version_line}")
project(retensor VERSION ${version} LANGUAGES C)

option(RETENSOR_TESTS "Build the C tests and benchmarks" OFF)
set(RETENSOR_SANITIZE "" CACHE STRING "Sanitizers, such as address,undefined")
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE RelWithDebInfo)
endif()

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_definitions(_GNU_SOURCE)
add_compile_options(-Wall -Wextra -Wpedantic -Wshadow -Wconversion -Wstrict-prototypes
                    -Wmissing-prototypes -Wvla -Wno-missing-field-initializers)
if(RETENSOR_SANITIZE)
  add_compile_options(-fsanitize=${RETENSOR_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${RETENSOR_SANITIZE})
endif()

find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(DEPENDENCIES REQUIRED IMPORTED_TARGET jansson libdeflate libpcre2-8 zlib)

# Compiled once, for the shared library, the command and the tests that reach inside.
file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS src/*.c)
add_library(core OBJECT ${core_sources})
target_include_directories(core PUBLIC include PRIVATE src)
target_link_libraries(core PUBLIC PkgConfig::DEPENDENCIES Threads::Threads m)
include(cmake/kernels.cmake)

add_library(retensor SHARED)
target_link_libraries(retensor PRIVATE core)
set_target_properties(retensor PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)

file(GLOB cli_sources CONFIGURE_DEPENDS cli/*.c)
if(cli_sources)
add_executable(command ${cli_sources})
target_link_libraries(command PRIVATE core)
set_target_properties(command PROPERTIES OUTPUT_NAME retensor)
endif()

if(RETENSOR_TESTS)
  enable_testing()
  add_subdirectory(tests/c)
  add_subdirectory(tests/kernels)
  add_subdirectory(bench)
endif()
