keel_sources(SOURCES
    ../Attention/AttentionCpu.cpp
    ../Gather/GatherCpu.cpp
    ../Linear/LinearCpu.cpp
    ../Norm/NormCpu.cpp
    ../Pointwise/PointwiseCpu.cpp
    ../Sampling/SamplingCpu.cpp
    ../Softmax/SoftmaxCpu.cpp)
