# The fp16 emulator.
target_sources(anegrad_objects PRIVATE
  emulator.c
  emulator_device.c
  emulator_ops.c
)
