keel_sources(keel-core
    INTERFACES
        Classification.ixx DraftModel.ixx Entity.ixx Generator.ixx ImageEncoder.ixx Keel.Models.ixx
        ModelConfig.ixx ModelFamily.ixx SaveQuantized.ixx Settings.ixx Support.ixx TextEncoder.ixx
    PARTITIONS
        Adapter.ixx Amendments.ixx Checkpoint.ixx Merger.ixx ShapeBuckets.ixx StackedExperts.ixx StoredFormats.ixx
        DecoderAsEncoder.ixx PlacedText.ixx TextPlan.ixx TextRunner.ixx
        Decoding/Cache.ixx Decoding/DecoderPlan.ixx Decoding/Engine.ixx Decoding/ModelDrafter.ixx Decoding/PagePool.ixx
        Decoding/PageTable.ixx Decoding/PassLoop.ixx Decoding/PrefixIndex.ixx Decoding/Scheduler.ixx
        Decoding/Sequence.ixx Decoding/Span.ixx Decoding/Speculator.ixx Decoding/StateCache.ixx
        Decoding/StatePool.ixx Decoding/StateTable.ixx Decoding/Steerer.ixx Decoding/Followers.ixx Decoding/GeneratorPlan.ixx
        Decoding/Relay.ixx
        Families/Shared/BertStyle.ixx Families/Shared/ImageStyle.ixx Families/Shared/LlamaStyle.ixx
        Families/Shared/LlamaLayers.ixx RotarySettings.ixx
    MODULE_UNITS
        Adapter.cpp Amendments.cpp BuiltInFamilies.cpp Checkpoint.cpp Classification.cpp Generator.cpp ImageEncoder.cpp
        Merger.cpp ModelConfig.cpp Settings.cpp ShapeBuckets.cpp Support.cpp TextEncoder.cpp
        SaveQuantized.cpp StackedExperts.cpp StoredFormats.cpp
        DecoderAsEncoder.cpp Entity.cpp PlacedText.cpp TextPlan.cpp TextRunner.cpp
        Decoding/Batching.cpp Decoding/Cache.cpp Decoding/DecoderPlan.cpp Decoding/Engine.cpp Decoding/ModelDrafter.cpp
        Decoding/NGramDrafter.cpp Decoding/PagePool.cpp Decoding/PageTable.cpp Decoding/PassLoop.cpp
        Decoding/PrefixIndex.cpp Decoding/Scheduler.cpp Decoding/Speculator.cpp Decoding/SteeredDraws.cpp
        Decoding/StateCache.cpp Decoding/StatePool.cpp Decoding/StateTable.cpp Decoding/Steerer.cpp
        Decoding/Followers.cpp Decoding/GeneratorPlan.cpp Decoding/Relay.cpp
        Families/Shared/BertStyle.cpp Families/Shared/ImageStyle.cpp Families/Shared/LlamaStyle.cpp
        Families/Shared/LlamaLayers.cpp RotarySettings.cpp
    SOURCES LowRank.cpp)
set_property(SOURCE Decoding/Followers.cpp TARGET_DIRECTORY keel-core
    APPEND PROPERTY COMPILE_DEFINITIONS KEEL_VERSION="${PROJECT_VERSION}")

# BuiltInFamilies.cpp has the one list of these.
file(GLOB families CONFIGURE_DEPENDS Families/*.cpp)
keel_sources(keel-core MODULE_UNITS ${families})
