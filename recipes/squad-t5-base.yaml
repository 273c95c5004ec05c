# t5-base on SQuAD 1.1, as text to text:
#   snugfit train train-v1.1.json --eval dev-v1.1.json --config recipes/squad-t5-base.yaml
# The usual recipe scores 81.56 exact match and 89.96 F1. The last four settings are the defaults of transformers.Trainer.
model: google-t5/t5-base
task: seq2seq
prompt: "question: {question} context: {context}"
max_length: 512
max_target_length: 16
lr: 1.0e-4
epochs: 4
batch_size: 256
schedule: linear
warmup: 0
weight_decay: 0
keep_best: false
