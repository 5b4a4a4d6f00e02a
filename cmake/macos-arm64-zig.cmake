# Cross-compiles for arm64 macOS with zig, which must be on the PATH. It brings libSystem and nothing
# else: tests/cross/macos.sh makes a prefix with the other headers and stub libraries.
set(CMAKE_SYSTEM_NAME Darwin)
set(CMAKE_SYSTEM_PROCESSOR arm64)
set(CMAKE_C_COMPILER zig cc -target aarch64-macos.14.0)
set(CMAKE_AR zig CACHE STRING "")
set(CMAKE_C_ARCHIVE_CREATE "zig ar qcs <TARGET> <OBJECTS>")
set(CMAKE_C_ARCHIVE_FINISH "")
set(CMAKE_INSTALL_NAME_TOOL true CACHE STRING "Nothing is installed")
set(CMAKE_FIND_ROOT_PATH_MODE_INCLUDE ONLY)
set(CMAKE_FIND_ROOT_PATH_MODE_LIBRARY ONLY)
