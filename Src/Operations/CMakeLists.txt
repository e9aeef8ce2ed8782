keel_sources(
    MODULES Attention.ixx Gather.ixx Linear.ixx Norm.ixx Operations.ixx Pointwise.ixx Pool.ixx Probability.ixx Support.ixx
    SOURCES Attention.cpp Bidirectional.cpp Gather.cpp Linear.cpp Norm.cpp Pointwise.cpp Pool.cpp Probability.cpp Support.cpp)
