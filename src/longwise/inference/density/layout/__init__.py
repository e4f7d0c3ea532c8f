"""Builds the kernel's memory layout of a design: tiles, blocks and SIMD lanes."""
