"""Encoding of formula terms as numeric columns."""
