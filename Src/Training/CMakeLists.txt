keel_sources(keel-training
    INTERFACES Keel.Training.ixx Optimizer.ixx Trainer.ixx TrainingCheckpoint.ixx
    PARTITIONS CheckpointFile.ixx OptimizerNodes.ixx SelectedTensors.ixx StartingWeights.ixx TrainingPlan.ixx
    MODULE_UNITS
        CheckpointFile.cpp Optimizer.cpp OptimizerNodes.cpp StartingWeights.cpp Trainer.cpp TrainingPlan.cpp
    SOURCES NormalDraws.cpp)
