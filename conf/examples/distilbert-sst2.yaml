# A text classifier, from TSV files with the columns `sentence` and `label` (GLUE's SST-2).
# Copy this file beside your model and data: paths are relative to it.
# tokenizer.json is found beside the model, and integer labels make accuracy the metric.
model: distilbert/model.onnx
data: sst2/train.tsv
eval: sst2/dev.tsv
out: distilbert-int8.onnx
