keel_sources(
    MODULES Cache.ixx Classification.ixx Decoder.ixx Encoder.ixx Engine.ixx Generator.ixx ImageEncoder.ixx Models.ixx
            Scheduler.ixx Support.ixx TextEncoder.ixx
    SOURCES Bert.cpp Cache.cpp Checkpoint.cpp Classification.cpp DecoderPlan.cpp Engine.cpp Generator.cpp Gpt2.cpp
            ImageEncoder.cpp Llama.cpp Scheduler.cpp Support.cpp TextEncoder.cpp Vit.cpp)
