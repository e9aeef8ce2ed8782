keel_sources(keel-core
    INTERFACES Keel.Kernels.ixx  # For keel-training to import.
    SOURCES
        BatchNorm/BatchNormCpu.cpp Convolution/ArrangeCpu.cpp Convolution/ConvolutionCpu.cpp
        Convolution/FilterGradientCpu.cpp Convolution/PhasesCpu.cpp Convolution/WindowPoolCpu.cpp
        Attention/AttentionCpu.cpp Bidirectional/BidirectionalCpu.cpp Bidirectional/QkvRotationCpu.cpp
        AttentionGradient/AttentionGradientCpu.cpp
        DeltaNet/DeltaNetCpu.cpp DeltaNet/DeltaNetGradientCpu.cpp
        Experts/ExpertsCpu.cpp
        Gather/GatherCpu.cpp Linear/ExpandCpu.cpp Linear/LinearCpu.cpp Loss/CrossEntropyCpu.cpp
        Norm/NormCpu.cpp Penalty/PenaltyCpu.cpp Pointwise/PointwiseCpu.cpp Pool/PoolCpu.cpp Sampling/SamplingCpu.cpp
        Optimizer/OptimizerCpu.cpp Softmax/SoftmaxCpu.cpp Steering/SteeringCpu.cpp
        BatchedMatmul/BatchedMatmulCpu.cpp Copy/Copy.cpp Copy/CopyCpu.cpp Pointwise/BinaryCpu.cpp
        Gather/ScatterCpu.cpp Norm/NormGradientCpu.cpp Pointwise/ActivationGradientCpu.cpp Pointwise/DropoutCpu.cpp
        Pointwise/UnaryCpu.cpp Reduce/ReduceCpu.cpp TopK/TopKCpu.cpp)
keel_install_headers(keel-core Functions.h)

if(KEEL_HAS_CUDA)
    keel_sources(keel-core
        SOURCES
            Attention/Attention.cu Attention/FlashPrefill.cu Attention/Rotary.cu Attention/SplitDecode.cu
            Attention/SplitSpans.cu Attention/StreamDecode.cu Attention/WideHeads.cu AttentionGradient/WideHeads.cu
            Experts/ExpertsGradient.cu Experts/FewRowExperts.cu Experts/GemvExperts.cu Experts/Grouped.cu
            Experts/Routing.cu
            BatchNorm/BatchNorm.cu Convolution/Arrange.cu Convolution/Convolution.cu Convolution/FilterGradient.cu
            Convolution/FilterGradientOnWarps.cu Convolution/OnWarps.cu Convolution/Phases.cu Convolution/Stem.cu
            Convolution/WindowPool.cu
            Bidirectional/Bidirectional.cu Bidirectional/OnWarps.cu Bidirectional/QkvRotation.cu
            AttentionGradient/AttentionGradient.cu AttentionGradient/OnWarps.cu Bidirectional/QkvRotationGradient.cu
            DeltaNet/ChunkGradient.cu DeltaNet/DeltaNet.cu DeltaNet/DeltaNetGradient.cu DeltaNet/PrepareChunks.cu
            DeltaNet/Recurrence.cu DeltaNet/ScanOnWarps.cu DeltaNet/TileGradient.cu
            Gather/Gather.cu Linear/FewRowLinear.cu Linear/GemvLinear.cu Loss/CrossEntropy.cu
            Linear/LinearCuda.cpp Linear/OneRowLinear.cu Linear/Repack.cu Linear/TiledLinear.cu Norm/Norm.cu
            Penalty/Penalty.cu Pointwise/Pointwise.cu Pool/Pool.cu Sampling/Sampling.cu Softmax/Softmax.cu
            Optimizer/Optimizer.cu Steering/Steering.cu
            BatchedMatmul/BatchedMatmulCuda.cpp Copy/Copy.cu Pointwise/Binary.cu Pointwise/Unary.cu Reduce/Reduce.cu
            Gather/Scatter.cu Norm/NormGradient.cu Pointwise/ActivationGradient.cu Pointwise/Dropout.cu
            TopK/TopK.cu)

    # Warpgroup products exist only in sm_90a, which no other card runs, and CMake chooses architectures by target.
    add_library(keel-hopper OBJECT Attention/HopperPrefill.cu Bidirectional/OnWarpgroups.cu Linear/DenseLinear.cu)
    target_sources(keel-hopper PRIVATE Convolution/OnWarpgroups.cu Linear/GatedLinear.cu Linear/SwappedLinear.cu)
    target_sources(keel-hopper PRIVATE Convolution/FilterGradientOnWarpgroups.cu Convolution/Persistent.cu)
    target_sources(keel-hopper PRIVATE AttentionGradient/OnWarpgroups.cu DeltaNet/ScanOnWarpgroups.cu)
    target_sources(keel-hopper PRIVATE Experts/GroupedOnWarpgroups.cu)
    set_target_properties(keel-hopper PROPERTIES CUDA_ARCHITECTURES 90a-real)
    target_include_directories(keel-hopper PRIVATE ${PROJECT_SOURCE_DIR}/Src)
    keel_enable_warnings(keel-hopper)
    target_sources(keel-core PRIVATE $<TARGET_OBJECTS:keel-hopper>)
endif()
