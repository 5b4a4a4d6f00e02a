# The language level and warnings of every target of ours. Nothing here reaches a parent project.
function(anegrad_target_defaults target)
  set_target_properties(${target} PROPERTIES C_STANDARD 11 C_STANDARD_REQUIRED ON C_EXTENSIONS OFF)
  if(NOT PROJECT_IS_TOP_LEVEL)
    # A parent's -ffast-math would remove the checks for NaN, and its -Werror is meant for its own code.
    target_compile_options(${target} PRIVATE -fno-fast-math -Wno-error)
    set_target_properties(${target} PROPERTIES UNITY_BUILD OFF)
  endif()
  # Contraction is off so that a*b+c rounds alike under every compiler; kernels ask for FMA by name.
  target_compile_options(${target} PRIVATE -Wall -Wextra -Wshadow -ffp-contract=off
                         $<$<BOOL:${ANEGRAD_WERROR}>:-Werror>)
  target_compile_definitions(${target} PRIVATE $<IF:$<PLATFORM_ID:Darwin>,_DARWIN_C_SOURCE,_GNU_SOURCE>)
endfunction()
