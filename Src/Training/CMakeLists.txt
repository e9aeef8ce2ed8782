keel_sources(keel-training INTERFACES Keel.Training.ixx Optimizer.ixx Trainer.ixx TrainingCheckpoint.ixx)
