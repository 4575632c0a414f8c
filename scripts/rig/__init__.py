"""What tests, benchmarks and the demo share: mounts, a slow source and datasets."""
