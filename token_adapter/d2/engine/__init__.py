"""Running a model: the inference loop, evaluation, `Predictor`, training and launching."""
