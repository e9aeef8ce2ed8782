keel_sources(
    MODULES Classification.ixx Decoder.ixx Engine.ixx Generator.ixx ImageEncoder.ixx Models.ixx Scheduler.ixx
            TextEncoder.ixx
    SOURCES Checkpoint.cpp DecoderPlan.cpp Engine.cpp Generator.cpp Gpt2.cpp Llama.cpp Scheduler.cpp)
