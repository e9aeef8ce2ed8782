keel_sources(
    MODULES
        Compute.ixx Context.ixx Device.ixx Memory.ixx RandomGenerator.ixx ScratchPool.ixx Scratchpads.ixx
        TensorList.ixx WeightSource.ixx
    SOURCES
        Context.cpp Device.cpp Memory.cpp RandomGenerator.cpp Scratchpad.cpp ScratchPool.cpp
        Scratchpads.cpp Tensor.cpp TensorList.cpp TensorListView.cpp ThreadPool.cpp)
