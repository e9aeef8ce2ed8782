keel_sources(
    SOURCES AxisMapping.cpp PillowResize.cpp RandomResizedCrop.cpp Resampler.cpp Resize.cpp
            ../../../Kernels/Resize/ResampleCpu.cpp
    CUDA ../../../Kernels/Resize/Resample.cu)
