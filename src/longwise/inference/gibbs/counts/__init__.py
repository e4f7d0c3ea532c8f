"""The sampler of Zhu & Weiss's Web Appendix C."""
