"""What mocks, recordings and faults mean. The proxy serves them."""
