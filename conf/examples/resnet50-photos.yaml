# An image classifier, from a folder that holds images and a labels.csv with the columns `file` and `label`.
# Copy this file beside your model and data: paths are relative to it.
# Images are prepared as the preprocessor_config.json beside the model says, and the gate's share of them is held out.
model: resnet50/model.onnx
data: photos
out: resnet50-int8.onnx
