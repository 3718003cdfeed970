"""The gRPC services, and their start-up."""
