keel_sources(
    MODULES
        NetworkStage.ixx Pipeline.ixx Running.ixx Serialization.ixx
        Execution/Executor.ixx Execution/Input.ixx Execution/Iteration.ixx Execution/Resources.ixx Execution/Stage.ixx
        Execution/Storage.ixx
    SOURCES
        Argument.cpp Failures.cpp Limits.cpp OperatorType.cpp PipelineGraph.cpp RunBatch.cpp Running.cpp Schema.cpp
        Execution/Executor.cpp Execution/Input.cpp Execution/Outputs.cpp Execution/Program.cpp Execution/Reports.cpp
        Execution/Resources.cpp Execution/Stage.cpp Execution/Storage.cpp Execution/Streams.cpp Operators/Axes.cpp)

add_subdirectory(Extensions)
add_subdirectory(Operators/Arithmetic)
add_subdirectory(Operators/Decoder)
add_subdirectory(Operators/Random)
add_subdirectory(Operators/Reader)
add_subdirectory(Operators/Rearrange)
add_subdirectory(Operators/Resize)
add_subdirectory(Serialization)
