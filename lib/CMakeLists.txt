# The objects are compiled once. The library exports their AG_API symbols; tests link them directly.
add_library(anegrad_objects OBJECT)
anegrad_target_defaults(anegrad_objects)
set_target_properties(anegrad_objects PROPERTIES POSITION_INDEPENDENT_CODE ON C_VISIBILITY_PRESET hidden)
target_include_directories(anegrad_objects PUBLIC "${PROJECT_SOURCE_DIR}/include" "${CMAKE_CURRENT_SOURCE_DIR}")
target_include_directories(anegrad_objects SYSTEM PUBLIC ${ANEGRAD_DEPENDENCY_INCLUDES})
target_compile_definitions(anegrad_objects PRIVATE AG__VERSION="${PROJECT_VERSION}")
target_link_libraries(anegrad_objects PUBLIC ${ANEGRAD_DEPENDENCY_LIBRARIES})

add_subdirectory(base)
add_subdirectory(mil)
add_subdirectory(cpu)
add_subdirectory(ane)
add_subdirectory(graph)
add_subdirectory(sched)
add_subdirectory(model)
add_subdirectory(train)
add_subdirectory(text)
add_subdirectory(diagnose)

add_library(anegrad $<TARGET_OBJECTS:anegrad_objects>)
add_library(anegrad::anegrad ALIAS anegrad)
set_target_properties(anegrad PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}
                      LINKER_LANGUAGE C)
target_include_directories(anegrad PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>")
# The installed package finds these again, where its user has them.
target_link_libraries(anegrad PRIVATE "$<BUILD_INTERFACE:${ANEGRAD_DEPENDENCY_LIBRARIES}>")
