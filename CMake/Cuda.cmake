# Sets KEEL_HAS_CUDA, and enables the CUDA language when it is true.

include(CheckLanguage)

set(KEEL_HAS_CUDA OFF)
if(KEEL_CUDA STREQUAL "AUTO")
    check_language(CUDA)
    if(CMAKE_CUDA_COMPILER)
        set(KEEL_HAS_CUDA ON)
    else()
        find_program(KEEL_NVCC NAMES "$ENV{CUDACXX}" nvcc NO_CACHE)
        if(KEEL_NVCC)
            message(WARNING "Keel is built without CUDA, because ${KEEL_NVCC} cannot compile a test program. "
                "Configure a new build folder with -DKEEL_CUDA=ON to see why.")
        endif()
    endif()
elseif(KEEL_CUDA)
    set(KEEL_HAS_CUDA ON)
endif()

if(KEEL_HAS_CUDA)
    if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
        # Machine code for Ampere, Ada and Hopper, and PTX that cards with none compile on first use.
        set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
        set(KEEL_CHOOSES_ARCHITECTURES ON)
    endif()
    set(CMAKE_CUDA_STANDARD 20)
    set(CMAKE_CUDA_STANDARD_REQUIRED ON)
    set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)
    enable_language(CUDA)
    # Blackwell gets machine code too, because a driver cannot compile the PTX of a toolkit newer than itself. It is
    # assembled from Hopper's PTX, which is the code that has been tested, and takes a third of the time to build.
    if(KEEL_CHOOSES_ARCHITECTURES AND CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
        set(has_ptx "$<AND:$<COMPILE_LANGUAGE:CUDA>,$<IN_LIST:90,$<TARGET_PROPERTY:CUDA_ARCHITECTURES>>>")
        add_compile_options("$<${has_ptx}:--generate-code=arch=compute_90,code=[sm_100,sm_120]>")
    endif()
    set(CUDAToolkit_rt_LIBRARY rt CACHE STRING "Named, not found: a sysroot can hide it from the search")
    find_package(CUDAToolkit 12.5 REQUIRED)
endif()
set(KEEL_HAS_CUDA ${KEEL_HAS_CUDA} CACHE INTERNAL "Cached so that an enclosing project can read it")
message(STATUS "Keel: CUDA device ${KEEL_HAS_CUDA}")
