keel_sources(keel-core
    INTERFACES Keel.Devices.ixx Cpu/CpuExecutionContext.ixx
    MODULE_UNITS Devices.cpp Cpu/CpuExecutionContext.cpp
    SOURCES Cpu/Convert.cpp Cpu/Machine.cpp Cpu/Quantize.cpp Cpu/RandomFill.cpp)
target_link_libraries(keel-core PRIVATE hwy::hwy Threads::Threads)

if(KEEL_HAS_CUDA)
    keel_sources(keel-core
        INTERFACES Cuda/CudaExecutionContext.ixx
        PARTITIONS Cuda/CudaAllocator.ixx
        MODULE_UNITS Cuda/CudaAllocator.cpp Cuda/CudaExecutionContext.cpp Cuda/Runtime.cpp
        SOURCES
            Cuda/Capture.cpp Cuda/Convert.cu Cuda/CublasLt.cpp Cuda/Curand.cpp Cuda/GreenContext.cpp Cuda/Quantize.cu
            Cuda/ToolkitLibrary.cpp Cuda/UploadByValue.cu)
    keel_install_headers(keel-core Cuda/CudaQueue.h)
    target_link_libraries(keel-core PUBLIC CUDA::cudart PRIVATE CUDA::nvtx3 ${CMAKE_DL_LIBS})
    # Keel loads these two at first use. A program is linked to them only if it uses a handle that a context lends.
    target_link_libraries(keel-core PRIVATE -Wl,--push-state,--as-needed CUDA::cublasLt CUDA::curand -Wl,--pop-state)
    cmake_path(GET CUDA_cublasLt_LIBRARY PARENT_PATH cublas_folder)
    cmake_path(GET CUDA_curand_LIBRARY PARENT_PATH curand_folder)
    set_property(SOURCE Cuda/CublasLt.cpp Cuda/Curand.cpp TARGET_DIRECTORY keel-core
        PROPERTY COMPILE_OPTIONS -DKEEL_CUBLAS_FOLDER="${cublas_folder}" -DKEEL_CURAND_FOLDER="${curand_folder}")
endif()
