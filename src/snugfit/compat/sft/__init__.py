"""The surface of TRL's SFTTrainer. docs/how-to/sft-trainer.md lists the differences."""
