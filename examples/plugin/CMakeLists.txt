cmake_minimum_required(VERSION 3.16)
project(bottleneck C)
find_package(anegrad REQUIRED)
anegrad_add_plugin(bottleneck bottleneck.c)
