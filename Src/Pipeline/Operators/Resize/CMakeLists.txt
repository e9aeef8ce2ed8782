keel_sources(
    SOURCES PillowResize.cpp RandomResizedCrop.cpp Resampler.cpp Resize.cpp Window.cpp
            ../../../Kernels/Resize/ResampleCpu.cpp
    CUDA ../../../Kernels/Resize/Resample.cu)
