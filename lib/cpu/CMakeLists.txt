# The fp16 emulator.
target_sources(anegrad_objects PRIVATE
  emulator.c
  emulator_device.c
  emulator_faults.c
  emulator_ops.c
)

# The compiler and the device.
target_sources(anegrad_objects PRIVATE
  attention_blocks.c
  attention_token.c
  compile.c
  cpu.c
  device.c
  isa/present.c
  lower_attention.c
  lower_blocks.c
  lower_columns.c
  visible_keys.c
  lower_elementwise.c
  lower_int8.c
  lower_matmul.c
  lower_norm.c
  lower_reduction.c
  lower_tokens.c
  matmul_blas.c
  matmul_dots.c
  matmul_gemm.c
  pool.c
  squares.c
  view.c
)

# The inner loops keep their sums in registers only when optimised, so they are, in any build type.
function(anegrad_add_isa name)
  target_sources(anegrad_objects PRIVATE isa/${name}.c)
  if(name IN_LIST ANEGRAD_UNINSTRUMENTED_ISAS)
    list(APPEND ARGN -fno-sanitize=all)
  endif()
  set_source_files_properties(isa/${name}.c TARGET_DIRECTORY anegrad_objects PROPERTIES
                              COMPILE_OPTIONS "-O2;${ARGN};${ANEGRAD_UNROLLED_FLAGS}")
endfunction()

anegrad_add_isa(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|amd64|AMD64)$")
  set(avx512_flags -mfma -mf16c -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  anegrad_add_isa(avx2 -mavx2 -mfma -mf16c)
  anegrad_add_isa(avx512 ${avx512_flags})
  anegrad_add_isa(avx512bf16 ${avx512_flags} -mavx512bf16 -mavx512vnni)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  # GCC's first scheduling pass hoists loads until the sums no longer fit in the registers.
  set(neon_flags $<$<C_COMPILER_ID:GNU>:-fno-schedule-insns>)
  anegrad_add_isa(neon ${neon_flags})
  if(APPLE) # every Mac has the dot product, and -march would drop what else it has
    anegrad_add_isa(neondot)
    anegrad_add_isa(neonbf16 -Xclang -target-feature -Xclang +bf16)
  else()
    anegrad_add_isa(neondot ${neon_flags} -march=armv8.2-a+dotprod)
    anegrad_add_isa(neonbf16 ${neon_flags} -march=armv8.2-a+dotprod+bf16)
  endif()
endif()
