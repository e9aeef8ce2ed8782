keel_sources(SOURCES Random.cpp ../../../Kernels/Random/Random.cpp CUDA ../../../Kernels/Random/Random.cu)
