target_sources(anegrad_objects PRIVATE
  attention.c
  embedding.c
  ffn.c
  head.c
  norm.c
)

# Each families/NAME.c defines ag__NAME_family. Adding the file adds the family.
file(GLOB family_files CONFIGURE_DEPENDS families/*.c)
target_sources(anegrad_objects PRIVATE ${family_files})
set(family_list "")
foreach(file IN LISTS family_files)
  get_filename_component(name "${file}" NAME_WE)
  string(APPEND family_list "AG_FAMILY(${name})\n")
endforeach()
file(CONFIGURE OUTPUT families.def CONTENT "${family_list}")
target_include_directories(anegrad_objects PRIVATE "${CMAKE_CURRENT_SOURCE_DIR}" "${CMAKE_CURRENT_BINARY_DIR}")
