set(kernels ../../../Kernels)
keel_sources(
    SOURCES
        Arithmetic.cpp Expression.cpp Normalize.cpp Promotion.cpp
        ${kernels}/Arithmetic/ChainCpu.cpp ${kernels}/Arithmetic/ChainPlan.cpp
        ${kernels}/Normalize/Normalize.cpp ${kernels}/Normalize/Statistics.cpp ${kernels}/Normalize/StatisticsCpu.cpp
    CUDA ${kernels}/Arithmetic/Chain.cu ${kernels}/Arithmetic/PackedChain.cu ${kernels}/Normalize/Statistics.cu)
