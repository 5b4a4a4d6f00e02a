# Cross-compiles for arm64 Linux with Debian's gcc-aarch64-linux-gnu. CTest runs the tests under qemu.
# CMAKE_FIND_ROOT_PATH names a folder with the arm64 packages unpacked, as tests/cross/neon.sh makes.
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_C_COMPILER aarch64-linux-gnu-gcc)
set(CMAKE_CROSSCOMPILING_EMULATOR qemu-aarch64 -L /usr/aarch64-linux-gnu -cpu max)
set(CMAKE_FIND_ROOT_PATH_MODE_INCLUDE ONLY)
set(CMAKE_FIND_ROOT_PATH_MODE_LIBRARY ONLY)
