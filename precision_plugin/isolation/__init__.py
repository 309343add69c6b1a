"""What a replay saves and puts back."""
