"""The benchmark: fixed workloads, their PyTorch peers, and the table that compares them."""
