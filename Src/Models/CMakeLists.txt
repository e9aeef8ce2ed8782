keel_sources(
    MODULES Decoder.ixx Engine.ixx Generator.ixx Models.ixx
    SOURCES Checkpoint.cpp DecoderPlan.cpp Engine.cpp Generator.cpp Gpt2.cpp Llama.cpp)
