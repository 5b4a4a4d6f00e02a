# anegrad_add_plugin(NAME SOURCES...) builds NAME.so, for the command's --plugin flag. A plug-in gets the public
# headers and links nothing: its calls go to the copy of the library in the program that loads it.
function(anegrad_add_plugin name)
  add_library(${name} MODULE ${ARGN})
  set_target_properties(${name} PROPERTIES PREFIX "" SUFFIX ".so" C_VISIBILITY_PRESET hidden)
  target_include_directories(${name} PRIVATE "$<TARGET_PROPERTY:anegrad::anegrad,INTERFACE_INCLUDE_DIRECTORIES>")
  target_link_options(${name} PRIVATE "$<$<PLATFORM_ID:Darwin>:LINKER:-undefined,dynamic_lookup>")
endfunction()
