# Sets KEEL_HAS_CUDA, and enables the CUDA language when it is true.

include(CheckLanguage)

set(KEEL_HAS_CUDA OFF)
if(KEEL_CUDA STREQUAL "AUTO")
    check_language(CUDA)
    if(CMAKE_CUDA_COMPILER)
        set(KEEL_HAS_CUDA ON)
    endif()
elseif(KEEL_CUDA)
    set(KEEL_HAS_CUDA ON)
endif()

if(KEEL_HAS_CUDA)
    if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
        # Machine code for Ampere, Ada and Hopper, and PTX that later cards compile on first use.
        set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
    endif()
    set(CMAKE_CUDA_STANDARD 20)
    set(CMAKE_CUDA_STANDARD_REQUIRED ON)
    set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)
    enable_language(CUDA)
    set(CUDAToolkit_rt_LIBRARY rt CACHE STRING "Named, not found: a sysroot can hide it from the search")
    find_package(CUDAToolkit 12.5 REQUIRED)
endif()
set(KEEL_HAS_CUDA ${KEEL_HAS_CUDA} CACHE INTERNAL "Cached so that an enclosing project can read it")
message(STATUS "Keel: CUDA device ${KEEL_HAS_CUDA}")
