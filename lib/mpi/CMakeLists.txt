# A library of its own, on anegrad's public interface: the core never links MPI.
add_library(anegrad_mpi exchange.c roll_call.c)
add_library(anegrad::mpi ALIAS anegrad_mpi)
anegrad_target_defaults(anegrad_mpi)
set_target_properties(anegrad_mpi PROPERTIES EXPORT_NAME mpi POSITION_INDEPENDENT_CODE ON C_VISIBILITY_PRESET hidden
                      VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
target_include_directories(anegrad_mpi PRIVATE "${PROJECT_SOURCE_DIR}/lib")
target_link_libraries(anegrad_mpi PUBLIC anegrad "$<BUILD_INTERFACE:MPI::MPI_C>"
                      PRIVATE "$<BUILD_INTERFACE:Threads::Threads>")
# Included from C++, mpi.h would otherwise ask for the bindings that the MPI standard has dropped.
target_compile_definitions(anegrad_mpi INTERFACE OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)
