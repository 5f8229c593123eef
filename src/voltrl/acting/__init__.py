"""Collecting experience: acting, packing decisions into sequences, and worker processes."""
