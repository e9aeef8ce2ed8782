keel_sources(
    MODULES Kernels.ixx
    CUDA
        Attention/Attention.cu
        Attention/FlashPrefill.cu
        Attention/Rotary.cu
        Attention/SplitDecode.cu
        Bidirectional/Bidirectional.cu
        Bidirectional/OnWarps.cu
        Gather/Gather.cu
        Linear/FewRowLinear.cu
        Linear/LinearCuda.cpp
        Linear/Repack.cu
        Linear/TiledLinear.cu
        Norm/Norm.cu
        Penalty/Penalty.cu
        Pointwise/Pointwise.cu
        Pool/Pool.cu
        Sampling/Sampling.cu
        Softmax/Softmax.cu)
add_subdirectory(Attention)
if(KEEL_HAS_CUDA)
    target_sources(keel-hopper PRIVATE Bidirectional/OnWarpgroups.cu)
endif()
