keel_sources(
    MODULES Cuda.ixx CudaAllocator.ixx
    SOURCES Capture.cpp Convert.cu CublasLt.cpp CudaAllocator.cpp CudaExecutionContext.cpp Curand.cpp Quantize.cu Runtime.cpp UploadByValue.cu)
target_link_libraries(keel PUBLIC CUDA::cudart PRIVATE CUDA::cublasLt CUDA::curand CUDA::nvtx3)
