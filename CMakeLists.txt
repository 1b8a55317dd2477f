# The library, and at the top level also the program and the provider. Only make builds the tests.
cmake_minimum_required(VERSION 3.16)

file(STRINGS fastinfer.h version REGEX "^#define FI_VERSION ")
string(REGEX MATCH "[0-9.]+" version "${version}")
project(fastinfer VERSION ${version} LANGUAGES C)

string(COMPARE EQUAL "${CMAKE_SOURCE_DIR}" "${PROJECT_SOURCE_DIR}" is_top_level)
option(FASTINFER_BUILD_PROGRAM "Build the command-line program" ${is_top_level})
option(FASTINFER_BUILD_PROVIDER "Build the execution provider for ONNX Runtime" ${is_top_level})

if(MSVC)
    # C11 brings the standard preprocessor.
    add_compile_options(/std:c11 /utf-8)
    add_compile_definitions(_CRT_SECURE_NO_WARNINGS)
else()
    set(CMAKE_C_STANDARD 99)
    # With no build type CMake does not optimise, and planning would be several times slower.
    add_compile_options($<$<CONFIG:>:-O2>)
endif()
if(NOT WIN32)
    find_package(Threads REQUIRED)
    set(system_libraries m ${CMAKE_DL_LIBS} Threads::Threads)
endif()

add_library(fastinfer src/library.c)
add_library(fastinfer::fastinfer ALIAS fastinfer)
target_include_directories(fastinfer PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>")
target_link_libraries(fastinfer PRIVATE ${system_libraries})
set_target_properties(fastinfer PROPERTIES
    C_VISIBILITY_PRESET default # a project that hides its own symbols must not hide the API
    WINDOWS_EXPORT_ALL_SYMBOLS ON # all but the API is static
    POSITION_INDEPENDENT_CODE ON
    SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})

if(FASTINFER_BUILD_PROGRAM)
    file(GLOB program_sources CONFIGURE_DEPENDS cli/*.c)
    add_executable(fastinfer-program ${program_sources})
    target_link_libraries(fastinfer-program PRIVATE fastinfer ${system_libraries})
    set_target_properties(fastinfer-program PROPERTIES OUTPUT_NAME fastinfer PDB_NAME program)
    # As much stack as Linux gives, for deeply nested models.
    if(WIN32)
        target_link_options(fastinfer-program PRIVATE
            "$<IF:$<BOOL:${MSVC}>,/STACK:8388608,-Wl$<COMMA>--stack$<COMMA>8388608>")
    endif()
endif()

if(FASTINFER_BUILD_PROVIDER)
    file(GLOB provider_sources CONFIGURE_DEPENDS provider/*.c)
    add_library(fastinfer_onnxruntime MODULE ${provider_sources})
    target_link_libraries(fastinfer_onnxruntime PRIVATE fastinfer ${system_libraries})
endif()
