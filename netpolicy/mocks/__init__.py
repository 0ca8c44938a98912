"""What mocks, recordings and faults mean. Imported only for a task that has them."""
