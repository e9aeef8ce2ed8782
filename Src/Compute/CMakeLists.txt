keel_sources(
    MODULES Compute.ixx Context.ixx Device.ixx Memory.ixx RandomGenerator.ixx WeightSource.ixx
    SOURCES Context.cpp Device.cpp Memory.cpp RandomGenerator.cpp Tensor.cpp)
