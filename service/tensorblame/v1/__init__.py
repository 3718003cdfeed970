"""The protocol, generated from `proto/` by `make protos`."""
