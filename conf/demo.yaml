# `make demo`: a sentence-embedding model from the Hugging Face hub, and 200 model-written lines of text.
# The tokenizer is found beside the model. Paths are relative to this file.
model: hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx
data: demo-sentences.txt
out: ../artifacts/minilm-int8.onnx
