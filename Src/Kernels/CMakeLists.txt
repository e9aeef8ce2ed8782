keel_sources(
    MODULES Kernels.ixx
    CUDA
        Attention/Attention.cu
        Attention/FlashPrefill.cu
        Attention/Rotary.cu
        Attention/SplitDecode.cu
        Gather/Gather.cu
        Linear/FewRowLinear.cu
        Linear/LinearCuda.cpp
        Linear/Repack.cu
        Linear/TiledLinear.cu
        Norm/Norm.cu
        Pointwise/Pointwise.cu
        Sampling/Sampling.cu
        Softmax/Softmax.cu)
add_subdirectory(Attention)
