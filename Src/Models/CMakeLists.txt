keel_sources(keel-core
    INTERFACES
        Classification.ixx Generator.ixx ImageEncoder.ixx Keel.Models.ixx ModelConfig.ixx ModelFamily.ixx Settings.ixx
        TextEncoder.ixx
    PARTITIONS
        Cache.ixx Checkpoint.ixx Engine.ixx Scheduler.ixx ShapeBuckets.ixx Support.ixx Families/Shared/BertStyle.ixx
        Families/Shared/LlamaStyle.ixx
    MODULE_UNITS
        BuiltInFamilies.cpp Cache.cpp Checkpoint.cpp Classification.cpp DecoderPlan.cpp Engine.cpp Generator.cpp
        ImageEncoder.cpp ModelConfig.cpp Scheduler.cpp Settings.cpp ShapeBuckets.cpp Support.cpp TextEncoder.cpp
        Families/Shared/BertStyle.cpp Families/Shared/LlamaStyle.cpp)

# BuiltInFamilies.cpp has the one list of these.
file(GLOB families CONFIGURE_DEPENDS Families/*.cpp)
keel_sources(keel-core MODULE_UNITS ${families})
