keel_library(keel-by-name ByName)
set_target_properties(keel-by-name PROPERTIES EXCLUDE_FROM_ALL ON)
target_link_libraries(keel-by-name PUBLIC keel-core keel-training PRIVATE keel-pipeline)
keel_sources(keel-by-name INTERFACES Keel.ByName.ixx Training.ixx
    MODULE_UNITS Operations.cpp Ranks.cpp TargetedGraph.cpp Training.cpp)
keel_precompile(keel-by-name)
