"""The result files of verify, diagnose and tune. Users keep these, so each carries a version."""
