keel_sources(
    MODULES Builder.ixx Footprint.ixx Graph.ixx Internals.ixx Network.ixx Plan.ixx
    SOURCES Builder.cpp Footprint.cpp Guards.cpp Loading.cpp Network.cpp Packing.cpp Plan.cpp)
