"""Reads the dumps that `enable_dump_debug_info` writes."""
