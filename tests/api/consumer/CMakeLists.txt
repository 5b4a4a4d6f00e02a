# A parent project at its least helpful: C++ only, strict, with no build type, and with a target
# named train. WAY is subdirectory, fetch or find; FROM is a folder or a git URL.
cmake_minimum_required(VERSION 3.21)
project(consumer LANGUAGES CXX)

add_compile_options(-Wall -Wextra -Wpedantic -Wold-style-cast -Werror)

function(describe_settings result)
  foreach(name CMAKE_BUILD_TYPE CMAKE_CXX_FLAGS CMAKE_CXX_STANDARD CMAKE_EXE_LINKER_FLAGS CMAKE_MODULE_PATH
               CMAKE_RUNTIME_OUTPUT_DIRECTORY CMAKE_INSTALL_PREFIX CMAKE_EXPORT_COMPILE_COMMANDS
               CMAKE_POSITION_INDEPENDENT_CODE BUILD_SHARED_LIBS BUILD_TESTING THREADS_PREFER_PTHREAD_FLAG)
    string(APPEND text "${name}=${${name}}\n")
  endforeach()
  foreach(name COMPILE_OPTIONS COMPILE_DEFINITIONS INCLUDE_DIRECTORIES LINK_OPTIONS)
    get_directory_property(value ${name})
    string(APPEND text "${name}=${value}\n")
  endforeach()
  set(${result} "${text}" PARENT_SCOPE)
endfunction()

function(check_target_names folder)
  get_directory_property(targets DIRECTORY "${folder}" BUILDSYSTEM_TARGETS)
  list(FILTER targets EXCLUDE REGEX "^anegrad")
  if(targets)
    message(FATAL_ERROR "anegrad took target names that are not its own: ${targets}")
  endif()
  get_directory_property(children DIRECTORY "${folder}" SUBDIRECTORIES)
  foreach(child IN LISTS children)
    check_target_names("${child}")
  endforeach()
endfunction()

describe_settings(before)
if(WAY STREQUAL "subdirectory")
  add_subdirectory("${FROM}" anegrad)
elseif(WAY STREQUAL "fetch")
  include(FetchContent)
  FetchContent_Declare(anegrad GIT_REPOSITORY "${FROM}" GIT_TAG tested)
  FetchContent_MakeAvailable(anegrad)
else()
  find_package(anegrad 0.1 REQUIRED PATHS "${FROM}" NO_DEFAULT_PATH)
  find_package(anegrad 0.1 REQUIRED) # as a second dependency might
endif()
describe_settings(after)

if(NOT before STREQUAL after)
  message(FATAL_ERROR "anegrad changed its parent's settings from\n${before}to\n${after}")
endif()
if(NOT WAY STREQUAL "find")
  check_target_names("${anegrad_SOURCE_DIR}")
endif()
foreach(name COMPILE_OPTIONS COMPILE_DEFINITIONS COMPILE_FEATURES LINK_OPTIONS)
  get_target_property(value anegrad::anegrad INTERFACE_${name})
  if(value)
    message(FATAL_ERROR "anegrad passes ${name} on to its users: ${value}")
  endif()
endforeach()

add_executable(train train.cpp)
target_link_libraries(train PRIVATE anegrad::anegrad)

if(WAY STREQUAL "find" AND WITH_MPI)
  find_package(anegrad REQUIRED COMPONENTS mpi)
endif()
if(WITH_MPI)
  add_executable(ranks ranks.cpp)
  target_link_libraries(ranks PRIVATE anegrad::mpi)
  target_compile_options(ranks PRIVATE -Wno-old-style-cast) # in MPI's own macros
endif()
