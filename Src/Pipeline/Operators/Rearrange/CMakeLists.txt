set(kernels ../../../Kernels/Rearrange)
keel_sources(
    SOURCES
        Cast.cpp Constant.cpp Crop.cpp CropArguments.cpp Flip.cpp Pad.cpp Rearrange.cpp Transpose.cpp WindowOperator.cpp
        ${kernels}/ImagesCpu.cpp ${kernels}/Parts.cpp ${kernels}/RearrangeCpu.cpp ${kernels}/Window.cpp
    CUDA ${kernels}/Images.cu ${kernels}/Rearrange.cu ${kernels}/Tiles.cu)
