cmake_minimum_required(VERSION 3.28)
project(Keel VERSION 0.1.0 LANGUAGES CXX)

set(KEEL_CUDA AUTO CACHE STRING "Build the CUDA device: ON, OFF, or AUTO to build it wherever nvcc is found")
option(KEEL_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(KEEL_BUILD_PROGRAMS "Build keel, keel-bench and the samples" ${PROJECT_IS_TOP_LEVEL})
option(KEEL_BUILD_FUZZER "With the tests, link keel-fuzz against libFuzzer" OFF)
set(KEEL_TEST_TAG "" CACHE STRING "Compile only the test files that use this tag, such as pipeline")
option(KEEL_INSTALL "Add Keel to what the build installs" ${PROJECT_IS_TOP_LEVEL})
option(KEEL_WARNINGS_AS_ERRORS "Fail the build on a compiler warning" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_ARCHIVE_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

include(CMake/Cuda.cmake)
include(CMake/Dependencies.cmake)
include(CMake/Precompile.cmake)
include(CMake/Warnings.cmake)

add_subdirectory(Src)

if(KEEL_BUILD_TESTS)
    enable_testing()
endif()

if(KEEL_BUILD_PROGRAMS)
    add_subdirectory(Src/CApi)
    add_subdirectory(Src/Cli)
    add_subdirectory(Benchmarks)
    add_subdirectory(Samples)
endif()

if(KEEL_BUILD_TESTS)
    add_subdirectory(Tests)
endif()

if(KEEL_INSTALL)
    include(CMake/Install.cmake)
endif()
