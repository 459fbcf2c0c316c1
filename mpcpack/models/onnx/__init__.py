"""From ONNX to a converted model, and back."""
