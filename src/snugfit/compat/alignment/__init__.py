"""TRL's DPOTrainer and GRPOTrainer, over the objectives of `tasks.alignment`."""
