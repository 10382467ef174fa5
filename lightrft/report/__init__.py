"""What a run shows of itself: warnings, TensorBoard and Weights & Biases, and the page report.html."""
