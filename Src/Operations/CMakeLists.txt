keel_sources(keel-core
    INTERFACES
        Attention.ixx Gather.ixx Keel.Operations.ixx Linear.ixx Matmul.ixx Norm.ixx Pointwise.ixx Pool.ixx
        Probability.ixx
    PARTITIONS Support.ixx
    MODULE_UNITS
        Attention.cpp Bidirectional.cpp Gather.cpp Linear.cpp Matmul.cpp Norm.cpp Pointwise.cpp Pool.cpp
        Probability.cpp Support.cpp)
