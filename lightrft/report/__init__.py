"""Reporting on a run: health warnings, TensorBoard, Weights & Biases, and report.html."""
