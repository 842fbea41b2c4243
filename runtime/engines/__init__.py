"""What runs an exported model: ONNX Runtime on the CPU or on CUDA, or TensorRT."""
