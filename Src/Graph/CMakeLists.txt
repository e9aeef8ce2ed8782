keel_sources(
    MODULES Binding.ixx Builder.ixx Footprint.ixx Graph.ixx Internals.ixx Network.ixx Plan.ixx ReadAhead.ixx
    SOURCES
        Binding.cpp Builder.cpp Footprint.cpp Guards.cpp Loading.cpp Network.cpp Packing.cpp Plan.cpp ReadAhead.cpp
        StoredWeights.cpp)
