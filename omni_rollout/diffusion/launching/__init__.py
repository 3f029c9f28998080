"""What is checked, planned and cleaned up around a launch."""
