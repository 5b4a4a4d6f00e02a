# anegrad_standin_framework  the stand-in, a shared library
# anegrad_standin_library    anegrad with the real Neural Engine code, which loads the stand-in
# anegrad_standin            the command on that library, as tests/anegrad-stand-in in the build folder
# None of them is installed. They are absent where GNUstep is.
find_path(ANEGRAD_GNUSTEP_INCLUDE_DIR Foundation/Foundation.h PATH_SUFFIXES GNUstep)
find_library(ANEGRAD_GNUSTEP_LIBRARY gnustep-base)
find_program(ANEGRAD_GOBJC NAMES gcc)
if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux" OR CMAKE_CROSSCOMPILING OR NOT ANEGRAD_GOBJC
   OR NOT ANEGRAD_GNUSTEP_INCLUDE_DIR OR NOT ANEGRAD_GNUSTEP_LIBRARY)
  message(STATUS "anegrad: no stand-in for the Neural Engine, which needs Linux, gobjc and libgnustep-base-dev")
  return()
endif()
execute_process(COMMAND "${ANEGRAD_GOBJC}" -print-file-name=libobjc.so OUTPUT_VARIABLE libobjc
                OUTPUT_STRIP_TRAILING_WHITESPACE)
execute_process(COMMAND "${ANEGRAD_GOBJC}" -print-file-name=include OUTPUT_VARIABLE objc_headers
                OUTPUT_STRIP_TRAILING_WHITESPACE)
if(NOT IS_ABSOLUTE "${libobjc}")
  message(STATUS "anegrad: no stand-in for the Neural Engine, which needs gobjc")
  return()
endif()

set(includes "${PROJECT_SOURCE_DIR}/include" "${PROJECT_SOURCE_DIR}/lib" "${PROJECT_SOURCE_DIR}/tests")

# The project's C compiler, gcc or clang, takes the Objective-C too, so sanitizers match.
set(objc_sources attributes.m classes.m events.m libraries.m)
set(objc_options -std=gnu11 -fobjc-exceptions -fconstant-string-class=NSConstantString)
if(CMAKE_C_COMPILER_ID MATCHES Clang)
  list(APPEND objc_options -fobjc-runtime=gcc "-idirafter${objc_headers}")
endif()
set_source_files_properties(${objc_sources} PROPERTIES COMPILE_OPTIONS "${objc_options}")

add_library(anegrad_standin_framework SHARED compiler.c engine.c refusals.c settings.c surface.c ${objc_sources})
anegrad_target_defaults(anegrad_standin_framework)
target_include_directories(anegrad_standin_framework PRIVATE ${includes})
target_include_directories(anegrad_standin_framework SYSTEM PRIVATE "${ANEGRAD_GNUSTEP_INCLUDE_DIR}")
target_link_libraries(anegrad_standin_framework PRIVATE anegrad_test_support "${ANEGRAD_GNUSTEP_LIBRARY}"
                      "${libobjc}")
target_link_options(anegrad_standin_framework PRIVATE "LINKER:--as-needed"
                    "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map")

get_target_property(ane_sources anegrad_objects ANEGRAD_ANE_SOURCES)
add_library(anegrad_standin_library STATIC ${ane_sources}
            "$<FILTER:$<TARGET_OBJECTS:anegrad_objects>,EXCLUDE,ane/absent>")
anegrad_target_defaults(anegrad_standin_library)
target_include_directories(anegrad_standin_library PUBLIC ${includes})
target_compile_definitions(anegrad_standin_library PRIVATE "AG__ANE_LABEL=\" (stand-in)\""
                           dlopen=standin_dlopen dlsym=standin_dlsym dlerror=standin_dlerror
                           nanosleep=standin_nanosleep)
target_link_libraries(anegrad_standin_library PUBLIC anegrad_standin_framework ${ANEGRAD_DEPENDENCY_LIBRARIES})
target_sources(anegrad_standin_library INTERFACE sanitizers.c)

if(TARGET anegrad_cli)
  get_target_property(cli_libraries anegrad_cli LINK_LIBRARIES)
  list(REMOVE_ITEM cli_libraries anegrad::anegrad)
  add_executable(anegrad_standin $<TARGET_OBJECTS:anegrad_cli>)
  anegrad_target_defaults(anegrad_standin)
  target_link_libraries(anegrad_standin PRIVATE anegrad_standin_library ${cli_libraries})
  set_target_properties(anegrad_standin PROPERTIES OUTPUT_NAME anegrad-stand-in ENABLE_EXPORTS ON
                        RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests")
endif()

foreach(tool compare_step count_step time_step)
  add_executable(${tool} ${tool}.c)
  anegrad_target_defaults(${tool})
  target_link_libraries(${tool} PRIVATE anegrad_standin_library)
endforeach()
