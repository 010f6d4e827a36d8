# An embedding model, from CSV files with the columns `sentence1`, `sentence2` and `score` (the STS benchmark).
# Copy this file beside your data: paths are relative to it.
# The metric embeds each sentence of a pair by itself, and ranks the pairs' cosines against the column `score`.
model: hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx
data: stsb/train.csv
eval: stsb/dev.csv
metric: spearman
out: minilm-int8.onnx
