# A project that uses Keel from outside. Scripts/check-package builds it.
cmake_minimum_required(VERSION 3.28)
project(Outside LANGUAGES CXX)

if(KEEL_GIT_URL)
    include(FetchContent)
    FetchContent_Declare(Keel GIT_REPOSITORY ${KEEL_GIT_URL} GIT_TAG ${KEEL_GIT_TAG})
    FetchContent_MakeAvailable(Keel)
else()
    find_package(Keel 0.1 REQUIRED)
endif()

add_executable(outside Main.cpp)
target_link_libraries(outside PRIVATE Keel::Keel)

# A model family of the project's own.
set(samples ${PROJECT_SOURCE_DIR}/../../Samples)
add_executable(family ${samples}/Family/Main.cpp)
target_sources(family PRIVATE FILE_SET CXX_MODULES BASE_DIRS ${samples} FILES ${samples}/Family/Opt.ixx)
target_link_libraries(family PRIVATE Keel::Keel)

# A program that needs no pipelines.
add_executable(core-only CoreOnly.cpp)
target_link_libraries(core-only PRIVATE Keel::Core)

if(OUTSIDE_KERNEL AND KEEL_HAS_CUDA)
    enable_language(CUDA)
    target_sources(outside PRIVATE Ramp.cu)
    set_source_files_properties(Ramp.cu PROPERTIES INCLUDE_DIRECTORIES ${PROJECT_SOURCE_DIR}/Own)
    target_compile_definitions(outside PRIVATE OUTSIDE_KERNEL)
    set_target_properties(outside PROPERTIES CUDA_ARCHITECTURES 80 CUDA_STANDARD 20 CUDA_RUNTIME_LIBRARY Shared)
endif()
