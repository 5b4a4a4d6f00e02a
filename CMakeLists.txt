cmake_minimum_required(VERSION 3.21)
project(anegrad VERSION 0.1.0 LANGUAGES C
        DESCRIPTION "Trains and runs transformers on the Apple Neural Engine and the CPU")

option(ANEGRAD_BUILD_EXAMPLES "Build the anegrad command and the example trainers" ${PROJECT_IS_TOP_LEVEL})
option(ANEGRAD_BUILD_TESTS "Build the tests, if cmocka is installed" ${PROJECT_IS_TOP_LEVEL})
option(ANEGRAD_ANE "On macOS, use the Neural Engine. OFF leaves out every private Apple name" ON)
option(ANEGRAD_WERROR "Treat compiler warnings as errors" OFF)

if(PROJECT_IS_TOP_LEVEL)
  if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
  endif()
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
endif()

include(cmake/TargetDefaults.cmake)
include(cmake/Dependencies.cmake)

add_subdirectory(lib)
add_subdirectory(kernels)
if(ANEGRAD_BUILD_EXAMPLES)
  add_subdirectory(examples)
endif()
if(ANEGRAD_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
