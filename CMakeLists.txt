# The library alone, for add_subdirectory and FetchContent. The Makefile builds everything else.
cmake_minimum_required(VERSION 3.16)

file(STRINGS fastinfer.h version REGEX "^#define FI_VERSION ")
string(REGEX MATCH "[0-9.]+" version "${version}")
project(fastinfer VERSION ${version} LANGUAGES C)

find_package(Threads REQUIRED)

add_library(fastinfer src/library.c)
add_library(fastinfer::fastinfer ALIAS fastinfer)
target_include_directories(fastinfer PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>")
target_compile_features(fastinfer PRIVATE c_std_99)
# With no build type CMake does not optimise, and planning would be several times slower.
target_compile_options(fastinfer PRIVATE $<$<CONFIG:>:-O2>)
target_link_libraries(fastinfer PRIVATE m ${CMAKE_DL_LIBS} Threads::Threads)
set_target_properties(fastinfer PROPERTIES
    C_VISIBILITY_PRESET default # a project that hides its own symbols must not hide the API
    POSITION_INDEPENDENT_CODE ON
    SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
