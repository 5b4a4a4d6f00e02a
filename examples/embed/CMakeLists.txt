# cmake -B build -DCMAKE_PREFIX_PATH=<where anegrad is installed> && cmake --build build && build/embed
cmake_minimum_required(VERSION 3.21)
project(embed LANGUAGES C)

find_package(anegrad 0.1 REQUIRED)

add_executable(embed embed.c)
target_compile_features(embed PRIVATE c_std_11)
target_link_libraries(embed PRIVATE anegrad::anegrad m)
