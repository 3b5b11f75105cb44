"""What guides a network: frozen encoders and geometry."""
