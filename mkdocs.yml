site_name: snugfit
site_description: Fine-tuning that fits and finishes
site_dir: build/site
strict: true
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy, search.highlight]
markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - index.md
  - install.md
  - quickstart.md
  - Tasks:
      - tasks/classification.md
      - tasks/regression.md
      - tasks/ner.md
      - tasks/question-answering.md
      - tasks/seq2seq.md
      - tasks/chat.md
      - tasks/preference.md
      - tasks/grpo.md
      - tasks/language-modeling.md
      - tasks/embedding.md
      - tasks/reranking.md
      - tasks/images.md
      - tasks/audio.md
      - tasks/image-chat.md
      - tasks/custom.md
  - How to:
      - how-to/data.md
      - how-to/check-data.md
      - how-to/large-data.md
      - how-to/training.md
      - how-to/few-shot.md
      - how-to/distillation.md
      - how-to/out-of-memory.md
      - how-to/lora.md
      - how-to/gpu.md
      - how-to/multi-gpu.md
      - how-to/resume.md
      - how-to/evaluate.md
      - how-to/report.md
      - how-to/sweep.md
      - how-to/predict.md
      - how-to/generate.md
      - how-to/serve.md
      - how-to/export.md
      - how-to/trainer.md
      - how-to/sft-trainer.md
      - how-to/trl-trainers.md
  - troubleshooting.md
  - support.md
  - Reference:
      - reference/commands.md
      - reference/settings.md
      - reference/python.md
      - reference/data-formats.md
      - reference/run-folder.md
      - reference/arguments.md
      - reference/trainer-arguments.md
  - Explanation:
      - explanation/memory.md
      - explanation/reproducibility.md
      - explanation/performance.md
      - explanation/defaults.md
      - explanation/scaling.md
      - architecture.md
      - explanation/internals.md
