set(sources
  batchcheck.c
  binding.c
  compile.c
  device.c
  faults.c
  foundation.c
  inspect.c
  int8.c
  layout.c
  model.c
  open.c
  power.c
  probes.c
  process.c
  program.c
  runtime.c
  selfcheck.c
  share.c
  share_probes.c
  surface.c
  variants.c
  worker.c
)
# The tests build the same files against their stand-in.
list(TRANSFORM sources PREPEND "${CMAKE_CURRENT_SOURCE_DIR}/")
set_target_properties(anegrad_objects PROPERTIES ANEGRAD_ANE_SOURCES "${sources}")

if(APPLE AND ANEGRAD_ANE)
  target_sources(anegrad_objects PRIVATE ${sources})
else()
  target_sources(anegrad_objects PRIVATE absent.c)
endif()
