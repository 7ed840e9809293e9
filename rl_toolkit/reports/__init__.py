"""Reports on a run or a sweep, as one HTML file."""
