keel_sources(
    MODULES Decoder.ixx Engine.ixx Generator.ixx Models.ixx Scheduler.ixx
    SOURCES Checkpoint.cpp DecoderPlan.cpp Engine.cpp Generator.cpp Gpt2.cpp Llama.cpp Scheduler.cpp)
