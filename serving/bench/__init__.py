"""What `omnijax bench` measures, and how."""
