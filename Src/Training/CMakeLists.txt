keel_sources(keel-training
    INTERFACES Keel.Training.ixx Optimizer.ixx Trainer.ixx TrainingCheckpoint.ixx
    PARTITIONS
        Agreement.ixx Bucket.ixx CheckpointFile.ixx DataParallel.ixx OptimizerNodes.ixx SelectedTensors.ixx Shares.ixx
        StartingWeights.ixx TrainingPlan.ixx
    MODULE_UNITS
        Agreement.cpp Bucket.cpp CheckpointFile.cpp DataParallel.cpp FirstRank.cpp Optimizer.cpp OptimizerNodes.cpp
        Shares.cpp StartingWeights.cpp Trainer.cpp TrainingPlan.cpp
    SOURCES NormalDraws.cpp)
