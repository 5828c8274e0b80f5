"""Speed measurements, beside peers."""
