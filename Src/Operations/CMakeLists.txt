keel_sources(keel-core
    INTERFACES
        Convolution.ixx
        Attention.ixx Gather.ixx Keel.Operations.ixx Linear.ixx Matmul.ixx Norm.ixx Pointwise.ixx Pool.ixx
        Probability.ixx Rearrange.ixx Reduce.ixx
    PARTITIONS Support.ixx
    MODULE_UNITS
        Convolution.cpp
        Attention.cpp Bidirectional.cpp Gather.cpp Linear.cpp Matmul.cpp Norm.cpp Pointwise.cpp Pool.cpp
        Probability.cpp Support.cpp
        BatchedMatmul.cpp Rearrange.cpp Reduce.cpp)
