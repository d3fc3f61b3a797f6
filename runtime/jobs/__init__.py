"""Long jobs: files of inputs to files of outputs, in constant memory and resumably."""
