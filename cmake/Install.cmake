# What `cmake --install` and `cpack` deliver. Every path in it is relative, so the result can be moved.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/anegrad")
set(data_dir "${CMAKE_INSTALL_DATADIR}/anegrad")

# anegrad_finds_libraries(TARGET FOLDER): once installed in FOLDER, it finds the shared libraries.
function(anegrad_finds_libraries target folder)
  set_target_properties(${target} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  if(BUILD_SHARED_LIBS)
    file(RELATIVE_PATH to_libraries "${folder}" "${CMAKE_INSTALL_FULL_LIBDIR}")
    set(origin "$<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>")
    set_property(TARGET ${target} APPEND PROPERTY INSTALL_RPATH "${origin}/${to_libraries}")
  endif()
endfunction()

install(TARGETS anegrad EXPORT anegradTargets INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(EXPORT anegradTargets NAMESPACE anegrad:: DESTINATION "${package_dir}")
install(DIRECTORY include/anegrad TYPE INCLUDE PATTERN mpi.h EXCLUDE)
install(FILES LICENSE DESTINATION "${data_dir}")

if(TARGET anegrad_mpi)
  anegrad_finds_libraries(anegrad_mpi "${CMAKE_INSTALL_FULL_LIBDIR}")
  install(TARGETS anegrad_mpi EXPORT anegradMpiTargets)
  install(EXPORT anegradMpiTargets NAMESPACE anegrad:: DESTINATION "${package_dir}")
  install(FILES include/anegrad/mpi.h DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}/anegrad")
endif()

if(TARGET anegrad_cli)
  anegrad_finds_libraries(anegrad_cli "${CMAKE_INSTALL_FULL_BINDIR}")
  install(TARGETS anegrad_cli)
  install(DIRECTORY examples/configs examples/plugin docs DESTINATION "${data_dir}")
  install(FILES README.md DESTINATION "${data_dir}" OPTIONAL)
endif()

# ---- find_package ----

configure_package_config_file(cmake/anegradConfig.cmake.in anegradConfig.cmake INSTALL_DESTINATION "${package_dir}")
write_basic_package_version_file(anegradConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES "${PROJECT_BINARY_DIR}/anegradConfig.cmake" "${PROJECT_BINARY_DIR}/anegradConfigVersion.cmake"
              cmake/Dependencies.cmake cmake/Plugin.cmake DESTINATION "${package_dir}")

# ---- pkg-config ----

set(link_flags "")
foreach(library IN LISTS ANEGRAD_DEPENDENCY_LIBRARIES)
  if(IS_ABSOLUTE "${library}")
    get_filename_component(folder "${library}" DIRECTORY)
    get_filename_component(name "${library}" NAME_WE)
    string(REGEX REPLACE "^lib" "-l" name "${name}")
    if(NOT folder IN_LIST CMAKE_C_IMPLICIT_LINK_DIRECTORIES)
      string(APPEND link_flags " -L\"${folder}\"")
    endif()
    string(APPEND link_flags " ${name}")
  elseif(library STREQUAL "Threads::Threads")
    string(APPEND link_flags " -pthread")
  elseif(library MATCHES "^-")
    string(APPEND link_flags " ${library}")
  else()
    string(APPEND link_flags " -l${library}")
  endif()
endforeach()

# With only the static library installed, plain `pkg-config --libs` has to be enough.
if(BUILD_SHARED_LIBS)
  string(STRIP "${link_flags}" pc_private_libs)
else()
  string(STRIP "${link_flags}" pc_libs)
endif()
file(RELATIVE_PATH pc_to_prefix "${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig" "${CMAKE_INSTALL_PREFIX}")
string(REGEX REPLACE "/$" "" pc_to_prefix "${pc_to_prefix}")
file(RELATIVE_PATH prefix_to_lib "${CMAKE_INSTALL_PREFIX}" "${CMAKE_INSTALL_FULL_LIBDIR}")
file(RELATIVE_PATH prefix_to_include "${CMAKE_INSTALL_PREFIX}" "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
configure_file(cmake/anegrad.pc.in anegrad.pc @ONLY)
install(FILES "${PROJECT_BINARY_DIR}/anegrad.pc" DESTINATION "${CMAKE_INSTALL_LIBDIR}/pkgconfig")

# ---- The archive. A parent project keeps the `package` target for itself. ----

if(PROJECT_IS_TOP_LEVEL)
  string(TOLOWER "anegrad-${PROJECT_VERSION}-${CMAKE_SYSTEM_NAME}-${CMAKE_SYSTEM_PROCESSOR}" CPACK_PACKAGE_FILE_NAME)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_SOURCE_GENERATOR TGZ)
  set(CPACK_SOURCE_IGNORE_FILES "/[.]git/" "^${PROJECT_SOURCE_DIR}/(build[^/]*|runs)/")
  set(CPACK_VERBATIM_VARIABLES ON)
  include(CPack)
endif()
