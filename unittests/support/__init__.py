"""What the tests share: transfers, operands, independent references and real models."""
