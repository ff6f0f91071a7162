"""What verify, diagnose and tune share: samples, comparison, workers and proposals."""
