"""The model's weights and experts, under the trainers' names."""
