keel_sources(keel-core
    INTERFACES
        Attention.ixx Convolution.ixx DeltaNet.ixx Experts.ixx Gather.ixx Gradients.ixx Keel.Operations.ixx Linear.ixx
        Loss.ixx Matmul.ixx Norm.ixx Pointwise.ixx Pool.ixx Probability.ixx Rearrange.ixx Reduce.ixx Share.ixx
    PARTITIONS Products.ixx Heads.ixx PointwiseRules.ixx Rules.ixx Splitting.ixx Support.ixx Windows.ixx
    MODULE_UNITS
        Attention.cpp Bidirectional.cpp DeltaNet.cpp RotaryTable.cpp Rotation.cpp
        BatchNorm.cpp Convolution.cpp ConvolutionGradient.cpp Windows.cpp
        Gather.cpp Gradients.cpp Norm.cpp Pointwise.cpp Pool.cpp Probability.cpp Rearrange.cpp Reduce.cpp Support.cpp
        PointwiseRules.cpp Rules.cpp
        Experts.cpp Share.cpp Splitting.cpp
        BatchedMatmul.cpp CrossEntropy.cpp Linear.cpp Lora.cpp Loss.cpp Matmul.cpp Products.cpp)
