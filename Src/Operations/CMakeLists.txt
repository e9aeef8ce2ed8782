keel_sources(keel-core
    INTERFACES
        Attention.ixx Convolution.ixx Gather.ixx Gradients.ixx Keel.Operations.ixx Linear.ixx Loss.ixx Matmul.ixx
        Norm.ixx Pointwise.ixx Pool.ixx Probability.ixx Rearrange.ixx Reduce.ixx
    PARTITIONS Support.ixx
    MODULE_UNITS
        Attention.cpp Bidirectional.cpp
        Convolution.cpp
        Gather.cpp Gradients.cpp Norm.cpp Pointwise.cpp Pool.cpp Probability.cpp Rearrange.cpp Reduce.cpp Support.cpp
        BatchedMatmul.cpp Linear.cpp Matmul.cpp)
