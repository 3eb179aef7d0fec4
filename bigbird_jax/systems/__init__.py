"""What an arm is: something that can fit, then summarize."""
