"""Speech to text: a recording goes through the model one window of 30 seconds at a time."""
