"""Many runs: sweeping over seeds and settings, comparing, and reporting."""
