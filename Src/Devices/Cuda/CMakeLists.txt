keel_sources(
    MODULES Cuda.ixx
    SOURCES Convert.cu CublasLt.cpp CudaExecutionContext.cpp Curand.cpp Runtime.cpp)
target_link_libraries(keel PUBLIC CUDA::cudart PRIVATE CUDA::cublasLt CUDA::curand)
