keel_sources(keel-core
    INTERFACES
        Backward.ixx Footprint.ixx Graph.ixx HostElement.ixx Keel.Graph.ixx Network.ixx Parameters.ixx Plan.ixx Weights.ixx
    PARTITIONS Binding.ixx DerivedWeights.ixx Internals.ixx PackedParts.ixx Parts.ixx ReadAhead.ixx
    MODULE_UNITS
        Binding.cpp Footprint.cpp Graph.cpp Guards.cpp Loading.cpp Network.cpp Parts.cpp Plan.cpp ReadAhead.cpp
        Backward.cpp DerivedWeights.cpp PackedParts.cpp Recomputation.cpp StoredWeights.cpp Views.cpp
    SOURCES Packing.cpp)
